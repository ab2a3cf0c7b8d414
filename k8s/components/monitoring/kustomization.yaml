# Scraping and alerts for the Prometheus Operator, and a dashboard for Grafana's sidecar to find.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - pod-monitor.yaml
  - alerts.yaml
configMapGenerator:
  - name: tokenloom-dashboard
    files:
      - tokenloom.json=dashboard.json
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1"
