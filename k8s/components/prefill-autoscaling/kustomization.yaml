# Scales the prefill workers of components/split with KEDA. components/autoscaling scales the decode workers.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - scaled-object.yaml
