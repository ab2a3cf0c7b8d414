apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-worker
spec:
  template:
    spec:
      containers:
        - name: worker
          command:
            - torchrun
            - --nnodes=$(LWS_GROUP_SIZE)
            - --node-rank=$(LWS_WORKER_INDEX)
            - --master-addr=$(LWS_LEADER_ADDRESS)
            - --nproc-per-node=$(TOKENLOOM_TENSOR_PARALLEL_SIZE)
            - --shutdown-timeout=3590 # or it kills the ranks 30 seconds into their drain
            - --module
            - tokenloom
          env:
            - name: TOKENLOOM_PIPELINE_PARALLEL_SIZE
              value: $(LWS_GROUP_SIZE)
          resources:
            requests: {cpu: "16", memory: 96Gi, ephemeral-storage: 180Gi}
            limits: {memory: 96Gi, nvidia.com/gpu: 4}
