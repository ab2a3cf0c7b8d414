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
          terminationDrainDuration: 120s
        # Prometheus scrapes from outside the mesh. PeerAuthentication can exempt only the ports of a Service.
        traffic.sidecar.istio.io/excludeInboundPorts: "8001"
