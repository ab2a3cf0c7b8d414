apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-worker
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: tokenloom-worker-cuda:0.1.0
          resources:
            requests: {cpu: "4", memory: 24Gi, ephemeral-storage: 40Gi}
            limits: {memory: 24Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm # NCCL needs more than a container's default
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
