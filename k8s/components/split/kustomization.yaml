# Prefill and decode workers that scale apart. It replaces the workers' Deployment, so list it after what changes that.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - copies
patches:
  - path: prefill.yaml
  - path: decode.yaml
  - patch: |
      $patch: delete
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: tokenloom-worker
  - target: {kind: ScaledObject, name: tokenloom-worker}
    patch: |
      - {op: replace, path: /spec/scaleTargetRef/name, value: tokenloom-decode}
