# One cache for all workers, so that a model is downloaded, converted and compiled once.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: tokenloom-worker
      spec:
        template:
          spec:
            containers:
              - name: worker
                resources:
                  requests: {ephemeral-storage: 1Gi}
            volumes:
              - name: model-cache
                emptyDir: null
                persistentVolumeClaim:
                  claimName: tokenloom-model-cache
