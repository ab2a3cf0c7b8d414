apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata:
  name: tokenloom-router
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tokenloom-router
  mtls: {mode: STRICT}
  portLevelMtls:
    "8000": {mode: PERMISSIVE} # Prometheus scrapes from outside the mesh
---
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata:
  name: tokenloom-worker
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tokenloom-worker
  mtls: {mode: STRICT}
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: tokenloom-worker
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tokenloom-worker
  action: ALLOW
  rules:
    - from:
        - source:
            principals: ["*/ns/tokenloom/sa/tokenloom-router"]
      to:
        - operation:
            ports: ["50061"]
