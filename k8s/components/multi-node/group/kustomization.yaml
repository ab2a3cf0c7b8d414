# Copies the worker's pod, with all that earlier components did to it, into a LeaderWorkerSet.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - leader-worker-set.yaml
configurations:
  - references.yaml
replacements:
  - source: {kind: Deployment, name: tokenloom-worker, fieldPath: spec.template}
    targets:
      - select: {kind: LeaderWorkerSet}
        fieldPaths:
          - spec.leaderWorkerTemplate.leaderTemplate
          - spec.leaderWorkerTemplate.workerTemplate
        options: {create: true}
