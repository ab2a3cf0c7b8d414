# Routers and workers, from built-in kinds alone; add components/cpu or components/gpu. Needs Kubernetes 1.30 or newer.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenloom
labels:
  - pairs:
      app.kubernetes.io/part-of: tokenloom
    includeTemplates: true
resources:
  - namespace.yaml
  - router.yaml
  - worker.yaml
  - network-policy.yaml

# Every option has a variable (docs/reference/options.md). A change here rolls the pods.
configMapGenerator:
  - name: tokenloom-router
    literals:
      - TOKENLOOM_WORKER=dns:///tokenloom-workers:50061
      - TOKENLOOM_LOG_FORMAT=json
      - TOKENLOOM_DRAIN_DELAY=2 # the preStop hook has given proxies 5 seconds already
      - TOKENLOOM_DRAIN_TIMEOUT=3580 # a stream that outlasts the grace period gets an error, not a broken connection
      # A Service balances connections, not calls, so old clients would never find a new router.
      - TOKENLOOM_MAX_CONNECTION_AGE=300
  - name: tokenloom-worker
    literals:
      - TOKENLOOM_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      # Change it with the model. Without it, a later pod may get newer weights, to which no stream can move.
      - TOKENLOOM_REVISION=12fd25f77366fa6b3b4b768ec3050bf629380bac
      - TOKENLOOM_DEVICE=cpu
      - TOKENLOOM_LOG_FORMAT=json
