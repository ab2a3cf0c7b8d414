# Without a mesh: TLS from clients to routers, and mutual TLS from routers to workers. The Secrets
# tokenloom-router-tls and tokenloom-worker-tls hold tls.crt, tls.key and ca.crt, as cert-manager writes them.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: tokenloom-router
    behavior: merge
    literals:
      - TOKENLOOM_TLS_CERT=/secrets/tls/tls.crt
      - TOKENLOOM_TLS_KEY=/secrets/tls/tls.key
      - TOKENLOOM_WORKER_TLS_CA=/secrets/tls/ca.crt
      - TOKENLOOM_WORKER_TLS_CERT=/secrets/tls/tls.crt
      - TOKENLOOM_WORKER_TLS_KEY=/secrets/tls/tls.key
  - name: tokenloom-worker
    behavior: merge
    literals:
      - TOKENLOOM_TLS_CERT=/secrets/tls/tls.crt
      - TOKENLOOM_TLS_KEY=/secrets/tls/tls.key
      - TOKENLOOM_TLS_CLIENT_CA=/secrets/tls/ca.crt
patches:
  - path: router.yaml
  - path: worker.yaml
  - target: {kind: Service, name: tokenloom}
    patch: |
      - {op: replace, path: /spec/ports/0/appProtocol, value: tls}
      - {op: replace, path: /spec/ports/1/appProtocol, value: https}
