apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-router
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tokenloom-router
  progressDeadlineSeconds: 3900 # the first routers are not ready before the first worker is
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tokenloom-router
    spec:
      serviceAccountName: tokenloom-router
      automountServiceAccountToken: false
      enableServiceLinks: false
      # It exits as soon as its streams have ended. This is more than preStop, the drain's delay and its timeout together.
      terminationGracePeriodSeconds: 3600
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tokenloom-router
      containers:
        - name: router
          image: tokenloom-router:0.1.0
          args: [router, --health-port=50052]
          envFrom:
            - configMapRef:
                name: tokenloom-router
          env:
            - name: TOKENLOOM_WORKER_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenloom-worker-token, key: token}
          ports:
            - name: grpc
              containerPort: 50051
            - name: http
              containerPort: 8000
          # A new router must reach a worker, so a rollout stops at one that cannot. From then on it stays in
          # the Service without workers too, and holds requests until one is back.
          startupProbe:
            grpc: {port: 50052, service: readiness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 1800
          readinessProbe:
            grpc: {port: 50052, service: accepting}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 50052, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep:
                seconds: 5 # until proxies have heard that this pod is leaving
          resources:
            requests: {cpu: "1", memory: 512Mi}
            # Four grammar compilers may take 1 GiB each, and past the limit the whole container is killed.
            limits: {memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: tokenloom
spec:
  selector:
    app.kubernetes.io/name: tokenloom-router
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
      appProtocol: kubernetes.io/h2c # Linkerd would take "grpc" for opaque TCP
    - name: http
      port: 8000
      targetPort: http
      appProtocol: http
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tokenloom-router
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenloom-router
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: tokenloom-router
---
# A router uses about one core for each of its --processes, so more load takes more routers.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tokenloom-router
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: tokenloom-router
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: ContainerResource
      containerResource:
        name: cpu
        container: router
        target:
          type: Utilization
          averageUtilization: 60
