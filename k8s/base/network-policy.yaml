# Only routers, and workers that pull KV blocks, may reach workers. That is a second guard beside their token.
# Egress is open: DNS, the model hub, the trace collector.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenloom-worker
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: tokenloom-worker
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: tokenloom-router
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: tokenloom-worker
      ports:
        - port: grpc
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: http
---
# Any client may call a router, on gRPC or through the OpenAI routes of its HTTP port. Add a `from` to narrow that.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenloom-router
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: tokenloom-router
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: grpc
        - port: http
