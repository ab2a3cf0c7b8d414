{{- /* Applies values.yaml to .objects. */ -}}

{{- define "tokenloom.options" -}}
  {{- $worker := deepCopy .values.worker.env -}}
  {{- with .values.model -}}
    {{- $_ := set $worker "TOKENLOOM_MODEL" . -}}
    {{- $_ := required "model needs a revision, so that all pods load the same weights" $.values.revision -}}
  {{- end -}}
  {{- with .values.revision }}{{ $_ := set $worker "TOKENLOOM_REVISION" . }}{{ end -}}
  {{- $router := deepCopy .values.router.env -}}
  {{- if ne (int .values.router.processes) 1 }}{{ $_ := set $router "TOKENLOOM_PROCESSES" .values.router.processes }}{{ end -}}
  {{- range $process, $variables := dict "router" $router "worker" $worker -}}
    {{- $data := (get $.objects (printf "ConfigMap/tokenloom-%s" $process)).data -}}
    {{- range $name, $value := $variables -}}
      {{- $_ := set $data $name (kindIs "string" $value | ternary $value (toJson $value)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- /* Multiplies a container's requests and limits, such as 512Mi, by a number. */ -}}
{{- define "tokenloom.multiply" -}}
  {{- range $amounts := first . -}}
    {{- range $name, $amount := $amounts -}}
      {{- $number := regexFind "^[0-9]+" $amount -}}
      {{- $_ := set $amounts $name (printf "%d%s" (mul $number (last $)) (trimPrefix $number $amount)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- define "tokenloom.workloads" -}}
  {{- range $object := .objects -}}
    {{- $pods := list -}}
    {{- if eq $object.kind "Deployment" -}}
      {{- $pods = list $object.spec.template -}}
    {{- else if eq $object.kind "LeaderWorkerSet" -}}
      {{- $pods = pick $object.spec.leaderWorkerTemplate "leaderTemplate" "workerTemplate" | values -}}
    {{- end -}}
    {{- range $pod := $pods -}}
      {{- $container := first $pod.spec.containers -}}
      {{- $role := get $.values (trimPrefix "tokenloom-" $object.metadata.name) | default dict -}}
      {{- $own := mergeOverwrite (get $.values $container.name | deepCopy) $role -}}
      {{- if not (kindIs "invalid" $own.replicas) }}{{ $_ := set $object.spec "replicas" $own.replicas }}{{ end -}}
      {{- if gt (int $own.processes) 1 }}{{ template "tokenloom.multiply" list $container.resources $own.processes }}{{ end -}}
      {{- with $own.resources }}{{ template "kustomize.merge" list $container (dict "resources" .) }}{{ end -}}
      {{- with $own.nodeSelector }}{{ $_ := set $pod.spec "nodeSelector" . }}{{ end -}}
      {{- with $.values.image.pullSecrets }}{{ $_ := set $pod.spec "imagePullSecrets" . }}{{ end -}}

      {{- $image := splitn ":" 2 $container.image -}}
      {{- $name := list $.values.image.registry $image._0 | compact | join "/" -}}
      {{- $_ := set $container "image" (printf "%s:%v" $name ($.values.image.tag | default $image._1)) -}}

      {{- /* A change of options rolls the pods. kustomize does that by renaming the ConfigMap. */ -}}
      {{- $checksum := get $.objects (printf "ConfigMap/tokenloom-%s" $container.name) | toJson | sha256sum -}}
      {{- template "kustomize.merge" list $pod.metadata (dict "annotations" (dict "checksum/options" $checksum)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
