# Sidecars with strict mutual TLS. The namespace's restricted pod security needs Istio's CNI node agent.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - traffic.yaml
  - security.yaml
patches:
  - target: {kind: Service, name: tokenloom}
    patch: |
      - {op: replace, path: /spec/ports/0/appProtocol, value: grpc}
  - path: router.yaml
  - path: worker.yaml
