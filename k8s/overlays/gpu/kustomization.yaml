# GPU workers. Needs NVIDIA's device plugin, the Prometheus Operator and KEDA.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenloom
resources:
  - ../../base
components:
  - ../../components/gpu
  - ../../components/monitoring
  - ../../components/autoscaling
