# Routers ask for a key from the file `keys` of the Secret tokenloom-api-keys, and notice changes to it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: tokenloom-router
    behavior: merge
    literals:
      - TOKENLOOM_API_KEYS_FILE=/secrets/api-keys/keys
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: tokenloom-router
      spec:
        template:
          spec:
            containers:
              - name: router
                volumeMounts:
                  - {name: api-keys, mountPath: /secrets/api-keys, readOnly: true}
            volumes:
              - name: api-keys
                secret: {secretName: tokenloom-api-keys}
