apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-worker
spec:
  template:
    spec:
      containers:
        - name: worker
          env:
            - {name: TOKENLOOM_WORKER_TOKEN, $patch: delete} # certificates take its place
          volumeMounts:
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: tokenloom-worker-tls}
