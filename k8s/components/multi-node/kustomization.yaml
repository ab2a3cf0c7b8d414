# Makes each worker a group of pods. It replaces the workers' Deployment, so list it last.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - torchrun
  - group
resources:
  - network-policy.yaml
patches:
  - patch: |
      $patch: delete
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: tokenloom-worker
  # Only a leader has ports, so only leaders may be probed, scraped and listed by the Service.
  - target: {kind: LeaderWorkerSet}
    patch: |
      - op: replace
        path: /spec/leaderWorkerTemplate/workerTemplate/metadata/labels/app.kubernetes.io~1name
        value: tokenloom-follower
      - {op: remove, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/ports}
      - {op: remove, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/startupProbe}
      - {op: remove, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/readinessProbe}
      - {op: remove, path: /spec/leaderWorkerTemplate/workerTemplate/spec/containers/0/livenessProbe}
  # Evicting a follower ends its whole group too.
  - target: {kind: PodDisruptionBudget, name: tokenloom-worker}
    patch: |
      - op: replace
        path: /spec/selector
        value:
          matchLabels:
            leaderworkerset.sigs.k8s.io/name: tokenloom-group
  - target: {kind: ScaledObject}
    patch: |
      - op: replace
        path: /spec/scaleTargetRef
        value: {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: tokenloom-group}
