# Without the Prometheus Operator, what stands under `spec` is a rule file as it is.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: tokenloom
spec:
  groups:
    - name: tokenloom
      rules:
        - alert: TokenloomNoRouter
          expr: max by (namespace) (up{job="tokenloom-router"}) == 0 or absent(up{job="tokenloom-router"})
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No router answers Prometheus.
            description: Look at the routers' pods, and at the PodMonitor if they run.
        - alert: TokenloomNoWorker
          expr: max by (namespace) (tokenloom_router_workers_ready) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No router in {{ $labels.namespace }} has a ready worker.
            description: Requests fail after --worker-wait. A worker that cannot start says why in its last log line.
        - alert: TokenloomModelHasNoWorker
          expr: |
            max by (namespace, model) (tokenloom_router_model_workers_ready{model!=""}) == 0
            and on (namespace) max by (namespace) (tokenloom_router_workers_ready) > 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.model }} has no ready worker, though other models do."
            description: Look at that model's workers.
        - alert: TokenloomWorkersUnreachable
          expr: tokenloom_router_workers_ready < on (namespace) group_left max by (namespace) (tokenloom_router_workers_ready)
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} reaches fewer workers than another router does."
            description: Look at its DNS, its network and its certificates.
        - alert: TokenloomRequestsFail
          expr: |
            sum by (namespace) (rate(tokenloom_router_requests_total{outcome=~"internal|unavailable"}[5m]))
            / sum by (namespace) (rate(tokenloom_router_requests_total[5m])) > 0.01
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $value | humanizePercentage }} of requests fail through no fault of their own."
            description: The routers' logs have each one, with its request id.
        - alert: TokenloomOverloaded
          expr: |
            sum by (namespace, model) (rate(tokenloom_router_requests_total{outcome="resource_exhausted"}[5m]))
            / sum by (namespace, model) (rate(tokenloom_router_requests_total[5m])) > 0.05
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} are refused."
            description: The queue is full. Add workers, or raise the autoscaler's maximum.
        - alert: TokenloomSlowFirstToken
          expr: |
            histogram_quantile(0.95, sum by (namespace, model, le) (
              rate(tokenloom_router_time_to_first_token_seconds_bucket[5m])
            )) > 10
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: One request in twenty waits {{ $value | humanizeDuration }} for {{ $labels.model }} to begin.
            description: Compare the queue, the prefix cache's hit rate and the prompts' lengths with the usual.
        - alert: TokenloomFailoverFailed
          expr: sum by (namespace, model, reason) (increase(tokenloom_router_failovers_failed_total[10m])) > 0
          labels: {severity: warning}
          annotations:
            summary: Streams of {{ $labels.model }} ended with their worker ({{ $labels.reason }}).
            description: With no_worker, no other had the same weights. With poison, a request kept killing its workers.
        - alert: TokenloomWorkersKeepFailing
          expr: max by (namespace) (sum without (reason) (increase(tokenloom_router_workers_lost_total{reason!="drained"}[30m]))) > 3
          labels: {severity: warning}
          annotations:
            summary: Workers in {{ $labels.namespace }} were lost more than three times in half an hour.
            description: Failover hides this from clients. Look for out-of-memory kills and bad nodes.
        - alert: TokenloomKvCacheThrashes
          expr: |
            sum by (namespace, model) (rate(tokenloom_worker_preemptions_total[5m]))
            / sum by (namespace, model) (rate(tokenloom_worker_requests_total[5m])) > 0.1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Requests for {{ $labels.model }} keep losing their KV blocks to each other.
            description: Add workers, raise --kv-cache-memory, or lower --max-batch-size.
        - alert: TokenloomRouterSaturated
          expr: rate(tokenloom_router_cpu_seconds_total[5m]) > 0.85
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: A process of {{ $labels.pod }} uses nearly all of the one core that it can.
            description: Its tokens come late and in bunches. Add routers, or raise --processes.
        - alert: TokenloomSlowKernels
          expr: tokenloom_worker_op_fallback == 1
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} runs {{ $labels.op }} on its slow reference."
            description: The tuned op failed its start-up check. Run `tokenloom doctor` on that node.
        - alert: TokenloomReloadFails
          expr: '{__name__=~"tokenloom_(router|worker)_reload_failing"} == 1'
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} cannot use its new {{ $labels.file }} files."
            description: It goes on with the last good certificates, or with the keys that it can read, and could not start again.
