apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-prefill
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-decode
