apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tokenloom
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [tokenloom-router, tokenloom-worker]}
  podMetricsEndpoints:
    - port: http
      interval: 15s
