# One NVIDIA GPU for each worker.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: tokenloom-worker
    behavior: merge
    literals:
      - TOKENLOOM_MODEL=Qwen/Qwen2.5-7B-Instruct
      - TOKENLOOM_REVISION=a09a35458c702b33eeacc393d103063234e8bc28
      - TOKENLOOM_DEVICE=cuda
patches:
  - path: worker.yaml
