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
# That port also has the OpenAI routes, which stay within the mesh.
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: tokenloom-router
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tokenloom-router
  action: DENY
  rules:
    - from:
        - source:
            notPrincipals: ["*"]
      to:
        - operation:
            ports: ["8000"]
            notPaths: [/metrics, /health]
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
            principals: ["*/ns/tokenloom/sa/tokenloom-router", "*/ns/tokenloom/sa/tokenloom-worker"]
      to:
        - operation:
            ports: ["50061"]
