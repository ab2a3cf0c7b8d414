apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tokenloom-prefill
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: tokenloom-prefill
  minReplicaCount: 1 # without one, decode workers compute their own prompts
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp: # the queue stays long while new workers load
          policies:
            - {type: Pods, value: 2, periodSeconds: 120}
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    - name: prompts # being computed or waiting, on each worker
      type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(avg_over_time(tokenloom_worker_requests_running{namespace="tokenloom",pod=~"tokenloom-prefill-.*"}[1m]) + avg_over_time(tokenloom_worker_requests_waiting{namespace="tokenloom",pod=~"tokenloom-prefill-.*"}[1m]))
        threshold: "1"
        ignoreNullValues: "false"
