apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-router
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
    spec:
      containers:
        - name: router
          env:
            - {name: TOKENLOOM_WORKER_TOKEN, $patch: delete} # the mesh's identities take its place
