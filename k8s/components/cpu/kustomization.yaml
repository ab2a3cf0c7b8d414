# A CPU worker sizes its threads and its KV cache from these limits.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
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
                  requests: {cpu: "4", memory: 4Gi}
                  limits: {cpu: "4", memory: 4Gi}
