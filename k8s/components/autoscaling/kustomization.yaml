# Scales the workers with KEDA, on what Prometheus has scraped from the routers.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - scaled-object.yaml
