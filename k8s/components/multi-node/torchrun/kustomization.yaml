# Runs a rank on each GPU of the pod. Each pod of a group is one stage of the pipeline.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: tokenloom-worker
    behavior: merge
    literals:
      - TOKENLOOM_MODEL=Qwen/Qwen2.5-72B-Instruct
      - TOKENLOOM_REVISION=495f39366efef23836d0cfae4fbe635880d2be31
      - TOKENLOOM_TENSOR_PARALLEL_SIZE=4 # the GPUs of a pod
patches:
  - path: worker.yaml
