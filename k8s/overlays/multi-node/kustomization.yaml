# Workers that span GPU nodes. Needs LeaderWorkerSet, and all that the gpu overlay needs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenloom
resources:
  - ../../base
components:
  - ../../components/gpu
  - ../../components/monitoring
  - ../../components/autoscaling
  - ../../components/multi-node
