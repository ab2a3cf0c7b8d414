{{- /*
The chart has no manifests of its own. These templates read the kustomize files beside them, so the two cannot drift.
They know the few features of kustomize that those files use, and a test holds them to kustomize's own result.
A template cannot return a value, so each changes `.objects`, a map from "kind/name" to an object.
*/ -}}

{{- /* Applies the kustomization.yaml in .folder. */ -}}
{{- define "kustomize.apply" -}}
  {{- $file := .files.Get (printf "%s/kustomization.yaml" .folder) | required (printf "there is no %s" .folder) | fromYaml -}}
  {{- range $name := $file.resources -}}
    {{- range $text := $.files.Get (printf "%s/%s" $.folder $name) | splitList "\n---\n" -}}
      {{- $object := fromYaml $text -}}
      {{- $_ := set $.objects (printf "%s/%s" $object.kind $object.metadata.name) $object -}}
    {{- end -}}
  {{- end -}}
  {{- range $file.configMapGenerator -}}
    {{- template "kustomize.configMap" dict "generator" . "objects" $.objects "files" $.files "folder" $.folder -}}
  {{- end -}}
  {{- range $file.components -}}
    {{- template "kustomize.apply" dict "objects" $.objects "files" $.files "folder" (printf "%s/%s" $.folder .) -}}
  {{- end -}}
  {{- range $file.patches -}}
    {{- $text := .patch | default ($.files.Get (printf "%s/%s" $.folder (.path | default ""))) -}}
    {{- if .target -}}
      {{- template "kustomize.jsonPatch" dict "objects" $.objects "target" .target "operations" (fromYamlArray $text) -}}
    {{- else -}}
      {{- template "kustomize.mergePatch" dict "objects" $.objects "patch" (fromYaml $text) -}}
    {{- end -}}
  {{- end -}}
  {{- range $file.replacements -}}
    {{- template "kustomize.copy" dict "objects" $.objects "source" .source "targets" .targets -}}
  {{- end -}}
  {{- range $labels := $file.labels -}}
    {{- range $object := $.objects -}}
      {{- $labelled := dict "metadata" (dict "labels" $labels.pairs) -}}
      {{- template "kustomize.merge" list $object $labelled -}}
      {{- if eq $object.kind "Deployment" }}{{ template "kustomize.merge" list $object.spec.template $labelled }}{{ end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- define "kustomize.configMap" -}}
  {{- $name := .generator.name -}}
  {{- $key := printf "ConfigMap/%s" $name -}}
  {{- $map := get .objects $key | default (dict "apiVersion" "v1" "kind" "ConfigMap" "metadata" (dict "name" $name) "data" dict) -}}
  {{- range .generator.literals -}}
    {{- $pair := splitn "=" 2 . -}}
    {{- $_ := set $map.data $pair._0 $pair._1 -}}
  {{- end -}}
  {{- range .generator.files -}}
    {{- $pair := splitn "=" 2 . -}}
    {{- $_ := set $map.data $pair._0 ($.files.Get (printf "%s/%s" $.folder $pair._1)) -}}
  {{- end -}}
  {{- with dig "options" "labels" nil .generator }}{{ $_ := set $map.metadata "labels" . }}{{ end -}}
  {{- $_ := set .objects $key $map -}}
{{- end -}}

{{- define "kustomize.mergePatch" -}}
  {{- $key := printf "%s/%s" .patch.kind .patch.metadata.name -}}
  {{- if not (hasKey .objects $key) -}}
    {{- fail (printf "a patch names %s, which is not there; split and multi-node replace the workers, so list them after what changes those" $key) -}}
  {{- else if get .patch "$patch" -}}
    {{- $_ := unset .objects $key -}}
  {{- else -}}
    {{- template "kustomize.merge" list (get .objects $key) .patch -}}
  {{- end -}}
{{- end -}}

{{- /* Merges the second map into the first. null deletes a key, and lists of named items are merged by name. */ -}}
{{- define "kustomize.merge" -}}
  {{- $target := first . -}}
  {{- range $key, $new := last . -}}
    {{- $old := get $target $key -}}
    {{- if kindIs "invalid" $new -}}
      {{- $_ := unset $target $key -}}
    {{- else if and (kindIs "map" $old) (kindIs "map" $new) -}}
      {{- template "kustomize.merge" list $old $new -}}
    {{- else if and (kindIs "slice" $old) (kindIs "slice" $new) (kindIs "map" (first $new)) (hasKey (first $new) "name") -}}
      {{- range $item := $new -}}
        {{- $same := dict -}}
        {{- range $old }}{{ if eq .name $item.name }}{{ $same = . }}{{ end }}{{ end -}}
        {{- if get $item "$patch" }}{{ $old = without $old $same -}}
        {{- else if $same }}{{ template "kustomize.merge" list $same $item -}}
        {{- else }}{{ $old = append $old (deepCopy $item) }}{{ end -}}
      {{- end -}}
      {{- $_ := set $target $key $old -}}
    {{- else -}}
      {{- $_ := set $target $key (deepCopy $new) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- /* Adds, replaces or removes keys of maps, in every object that .target matches. */ -}}
{{- define "kustomize.jsonPatch" -}}
  {{- range $object := .objects -}}
    {{- if and (eq $object.kind $.target.kind) (eq $object.metadata.name ($.target.name | default $object.metadata.name)) -}}
      {{- range $operation := $.operations -}}
        {{- $path := $operation.path | replace "~1" "\t" | splitList "/" | rest -}}
        {{- $parent := $object -}}
        {{- range initial $path -}}
          {{- if kindIs "slice" $parent }}{{ $parent = index $parent (atoi .) }}{{ else }}{{ $parent = get $parent . }}{{ end -}}
        {{- end -}}
        {{- $key := last $path | replace "\t" "/" -}}
        {{- if eq $operation.op "remove" }}{{ $_ := unset $parent $key -}}
        {{- else }}{{ $_ := set $parent $key (deepCopy $operation.value) }}{{ end -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- /* A replacement: copies a field of one object into others. */ -}}
{{- define "kustomize.copy" -}}
  {{- $value := get .objects (printf "%s/%s" .source.kind .source.name) -}}
  {{- if not $value }}{{ fail "split and multi-node cannot be combined" }}{{ end -}}
  {{- range splitList "." .source.fieldPath }}{{ $value = get $value . }}{{ end -}}
  {{- range $target := .targets -}}
    {{- range $target.fieldPaths -}}
      {{- $operation := dict "op" "add" "path" (printf "/%s" (replace "." "/" .)) "value" $value -}}
      {{- template "kustomize.jsonPatch" dict "objects" $.objects "target" $target.select "operations" (list $operation) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
