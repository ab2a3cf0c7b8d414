apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: tokenloom
spec:
  host: tokenloom
  trafficPolicy:
    loadBalancer:
      simple: LEAST_REQUEST
---
# No timeout: a stream lasts as long as its client's deadline allows. A full queue is not retried, since its
# routers share their workers.
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata:
  name: tokenloom
spec:
  hosts: [tokenloom]
  http:
    - match:
        - port: 50051
      route:
        - destination:
            host: tokenloom
            port: {number: 50051}
      retries:
        attempts: 2
        retryOn: connect-failure,refused-stream,unavailable
    - match:
        - port: 8000
      route:
        - destination:
            host: tokenloom
            port: {number: 8000}
      retries:
        attempts: 2
        retryOn: connect-failure,refused-stream,503
