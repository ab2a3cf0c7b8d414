# It has no `replicas`, which would undo the autoscaler's work at each apply.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-worker
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tokenloom-worker
  minReadySeconds: 35 # routers must know a new worker before an old one goes, and cluster DNS caches for 30 seconds
  progressDeadlineSeconds: 3900
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tokenloom-worker
    spec:
      serviceAccountName: tokenloom-worker
      automountServiceAccountToken: false
      enableServiceLinks: false
      # For streams that cannot move, as when the model changes; it exits as soon as it has none.
      # There is no preStop: a worker tells its routers itself that it is leaving.
      terminationGracePeriodSeconds: 3600
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: tokenloom-worker
      containers:
        - name: worker
          image: tokenloom-worker-cpu:0.1.0
          args: [worker, --health-port=50062]
          envFrom:
            - configMapRef:
                name: tokenloom-worker
          env:
            - name: TOKENLOOM_WORKER_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenloom-worker-token, key: token}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenloom-hub, key: token, optional: true}
          ports:
            - name: grpc
              containerPort: 50061
            - name: http
              containerPort: 8001
          startupProbe: # an hour to download, load and warm up
            grpc: {port: 50062, service: readiness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 1800
          readinessProbe:
            grpc: {port: 50062, service: readiness}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 50062, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {ephemeral-storage: 4Gi} # for model-cache: the download, and as much again for converted weights
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: model-cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: model-cache # outlives a restart of the container; components/shared-cache outlives the pod
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: tokenloom-workers
spec:
  clusterIP: None
  # Routers ask each worker whether it is ready. Listing it early lets DNS caches catch up while it loads.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: tokenloom-worker
  ports:
    - name: grpc
      port: 50061
      targetPort: grpc
      # Routers dial pod addresses. Istio would route HTTP/2 by host name, and find neither a route nor mutual TLS.
      appProtocol: tcp
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tokenloom-worker
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenloom-worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: tokenloom-worker
