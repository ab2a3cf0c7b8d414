# Ranks meet on ports of their own choice, with no authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tokenloom-group
spec:
  podSelector:
    matchLabels:
      leaderworkerset.sigs.k8s.io/name: tokenloom-group
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              leaderworkerset.sigs.k8s.io/name: tokenloom-group
