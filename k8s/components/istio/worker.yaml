apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-worker
spec:
  template:
    metadata:
      labels:
        sidecar.istio.io/inject: "true"
      annotations:
        # By default a sidecar leaves 5 seconds after SIGTERM, and cuts the streams that are still draining.
        proxy.istio.io/config: |
          holdApplicationUntilProxyStarts: true
          proxyMetadata:
            EXIT_ON_ZERO_ACTIVE_CONNECTIONS: "true"
        # Prometheus scrapes from outside the mesh. PeerAuthentication can exempt only the ports of a Service.
        traffic.sidecar.istio.io/excludeInboundPorts: "8001"
    spec:
      containers:
        - name: worker
          env:
            - {name: TOKENLOOM_WORKER_TOKEN, $patch: delete} # the mesh's identities take its place
            - {name: TOKENLOOM_TRUST_NETWORK, value: "true"}
