apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-decode
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: decode
  template:
    metadata:
      labels:
        app.kubernetes.io/component: decode
    spec:
      containers:
        - name: worker
          env:
            - {name: TOKENLOOM_ROLE, value: decode}
