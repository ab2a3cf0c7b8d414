{{- $objects := dict -}}
{{- template "kustomize.apply" dict "objects" $objects "files" .Files "folder" "base" -}}
{{- range .Values.components -}}
  {{- template "kustomize.apply" dict "objects" $objects "files" $.Files "folder" (printf "components/%s" .) -}}
{{- end -}}
{{- template "tokenloom.options" dict "objects" $objects "values" .Values -}}
{{- template "tokenloom.workloads" dict "objects" $objects "values" .Values -}}
{{- range .Values.patches -}}
  {{- template "kustomize.mergePatch" dict "objects" $objects "patch" . -}}
{{- end -}}

{{- /* The namespace holds the release, so it cannot be part of it. Queries and Istio's policy spell its name. */ -}}
{{- $namespace := .Release.Namespace -}}
{{- range $object := omit $objects "Namespace/tokenloom" }}
{{- $_ := set $object.metadata "namespace" $namespace }}
---
{{ toYaml $object | replace "namespace=\"tokenloom\"" (printf "namespace=%q" $namespace) | replace "/ns/tokenloom/" (printf "/ns/%s/" $namespace) }}
{{- end }}
