{{/* The role, which is coordinator, ctx or gen, is given as (list $ ROLE). */}}
{{- define "kvrelay.name" -}}
{{ printf "%s-%s" (first .).Release.Name (last .) | trunc 63 }}
{{- end }}

{{- define "kvrelay.releaseLabels" -}}
app.kubernetes.io/name: kvrelay
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvrelay.labels" -}}
{{ include "kvrelay.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kvrelay.metadata" -}}
name: {{ include "kvrelay.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "kvrelay.labels" . | nindent 2 }}
{{- end }}

{{/* The role's Service. The last dot keeps resolvers from trying their search domains first. */}}
{{- define "kvrelay.host" -}}
{{ include "kvrelay.name" . }}.{{ (first .).Release.Namespace }}.svc.{{ (first .).Values.clusterDomain }}.
{{- end }}

{{- define "kvrelay.secret" -}}
{{ .Values.existingSecret | default (include "kvrelay.name" (list . "keys")) }}
{{- end }}

{{/* Not empty if the role's workers are SGLang's, or vLLM's with kvrelay's connector. */}}
{{- define "kvrelay.hasSidePort" -}}
{{- $config := (first .).Values.config }}
{{- $section := eq (last .) "ctx" | ternary "context_servers" "generation_servers" }}
{{- $arguments := dig $section "engine_args" $config.engine_args $config | toJson }}
{{- $namesOthers := regexMatch "--kv[-_]transfer[-_]config" $arguments }}
{{- if eq $config.engine "sglang" }}yes
{{- else if and (eq $config.engine "vllm") (or (not $namesOthers) (contains "KVRelayConnector" $arguments)) }}yes{{ end }}
{{- end }}

{{/* The data-parallel ranks of each of the role's workers. Each has its own side port. */}}
{{- define "kvrelay.ranks" -}}
{{- $config := (first .).Values.config }}
{{- $section := eq (last .) "ctx" | ternary "context_servers" "generation_servers" }}
{{- dig $section "data_parallel_size" nil $config | default $config.data_parallel_size | default 1 | int }}
{{- end }}

{{/* The name of a rank's side port. */}}
{{- define "kvrelay.sidePort" -}}
side{{ if . }}-{{ . }}{{ end }}
{{- end }}

{{/* The cluster's YAML file. Every pod has an address of its own, so all use the same ports. */}}
{{- define "kvrelay.config" -}}
{{- $config := mergeOverwrite (deepCopy .Values.config) (dict "hostname" "0.0.0.0" "port" 8000) }}
{{- range $role, $key := dict "ctx" "context_servers" "gen" "generation_servers" }}
  {{- $section := get $config $key | default dict }}
  {{- $host := include "kvrelay.host" (list $ $role) }}
  {{- $hasSidePort := include "kvrelay.hasSidePort" (list $ $role) }}
  {{- if not $config.disagg_cluster }}
    {{- $_ := set $section "urls" (list (printf "dns://%s:8000" $host)) }}
    {{- if $hasSidePort }}
      {{- $_ := set $section "admin_urls" (list (printf "dns://%s:9000" $host)) }}
    {{- end }}
  {{- end }}
  {{- $_ := set $config $key $section }}
{{- end }}
{{- toYaml $config }}
{{- end }}
