# CPU workers in an Istio mesh. Needs Istio, the Prometheus Operator and KEDA.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenloom
resources:
  - ../../base
components:
  - ../../components/cpu
  - ../../components/monitoring
  - ../../components/autoscaling
  - ../../components/istio
