apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-router
spec:
  template:
    spec:
      containers:
        - name: router
          env:
            - {name: TOKENLOOM_WORKER_TOKEN, $patch: delete} # certificates take its place
          volumeMounts:
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: tokenloom-router-tls}
