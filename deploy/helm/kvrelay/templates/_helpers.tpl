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

{{/* Not empty unless TLS is turned off. Values that an older release stored have no `tls`. */}}
{{- define "kvrelay.hasTls" -}}
{{- if dig "enabled" true (.Values.tls | default dict) }}yes{{ end }}
{{- end }}

{{- define "kvrelay.tlsSecret" -}}
{{ (.Values.tls | default dict).existingSecret | default (include "kvrelay.name" (list . "tls")) }}
{{- end }}

{{/* The name by which KEDA and Prometheus check the certificate. */}}
{{- define "kvrelay.serverName" -}}
{{ include "kvrelay.host" (list . "coordinator") | trimSuffix "." }}
{{- end }}

{{/* A probe that asks a worker's ports for /health, given as (list $ EXCUSE PORT...). An answer that
     holds a non-empty EXCUSE passes too. The kubelet's own asks one port, and has no certificate. */}}
{{- define "kvrelay.askHealth" -}}
exec:
  command:
    - python3
    - -ISc
    - |
      import http.client, ssl, sys
      excuse, *ports = sys.argv[1:]
      for port in map(int, ports):
          {{- if include "kvrelay.hasTls" (first .) }}
          context = ssl.create_default_context(cafile="/etc/kvrelay-tls/ca.crt")
          context.check_hostname, context.verify_flags = False, ssl.VERIFY_DEFAULT
          context.load_cert_chain("/etc/kvrelay-tls/tls.crt", "/etc/kvrelay-tls/tls.key")
          server = http.client.HTTPSConnection("127.0.0.1", port, context=context)
          {{- else }}
          server = http.client.HTTPConnection("127.0.0.1", port)
          {{- end }}
          server.request("GET", "/health")
          why = (reply := server.getresponse()).read().decode()
          if reply.status != 200 and not (excuse and excuse in why):
              sys.exit(f"port {port} answers {reply.status}: {why}")
    {{- range rest . }}
    - {{ quote . }}
    {{- end }}
{{- end }}

{{/* A probe of a pod's main port, given as (list $ ROLE PATH). A worker's PATH is /health. */}}
{{- define "kvrelay.probe" -}}
{{- $hasTls := include "kvrelay.hasTls" (first .) }}
{{- if and $hasTls (ne (index . 1) "coordinator") -}}
{{ include "kvrelay.askHealth" (list (first .) "" 8000) }}
{{- else -}}
httpGet: {path: {{ last . }}, port: http, scheme: {{ if $hasTls }}HTTPS{{ else }}HTTP{{ end }}}
{{- end }}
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
{{- if include "kvrelay.hasTls" . }}
  {{- $tls := $config.tls | default dict }}
  {{- range $key, $file := dict "cert_file" "tls.crt" "key_file" "tls.key" "ca_file" "ca.crt" }}
    {{- if hasKey $tls $key }}{{ fail (printf "the chart sets config.tls.%s: give your files in tls.existingSecret" $key) }}{{ end }}
    {{- $_ := set $tls $key (print "/etc/kvrelay-tls/" $file) }}
  {{- end }}
  {{- $_ := set $config "tls" $tls }}
{{- else if $config.tls }}
  {{- fail "config.tls needs tls.enabled" }}
{{- end }}
{{- $isAlike := and (ne $config.engine "sglang") (not (hasKey $config "conditional_disagg_config")) }}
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
  {{- if or (hasKey $section "engine_args") (hasKey $section "max_seq_len") (and (eq $config.engine "vllm") (not $hasSidePort)) }}
    {{- $isAlike = false }}
  {{- end }}
  {{- $_ := set $config $key $section }}
{{- end }}
{{- if and $isAlike (not $config.roles) }}{{ $_ := set $config "roles" "flexible" }}{{ end }}
{{- toYaml $config }}
{{- end }}
