apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-router
spec:
  template:
    spec:
      containers:
        - name: router
          volumeMounts:
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: tokenloom-router-tls}
