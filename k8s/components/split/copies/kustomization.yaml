# Copies the workers' Deployment, with all that earlier components did to it, once for each role.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - deployments.yaml
replacements:
  - source: {kind: Deployment, name: tokenloom-worker, fieldPath: spec}
    targets:
      - select: {kind: Deployment, name: tokenloom-prefill}
        fieldPaths: [spec]
        options: {create: true}
      - select: {kind: Deployment, name: tokenloom-decode}
        fieldPaths: [spec]
        options: {create: true}
