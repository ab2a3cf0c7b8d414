apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-prefill
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: prefill
  template:
    metadata:
      labels:
        app.kubernetes.io/component: prefill
    spec:
      containers:
        - name: worker
          env:
            - {name: TOKENLOOM_ROLE, value: prefill}
