{{- /* The authority lasts through upgrades, and each upgrade renews the certificate. No pod gets the
       authority's key. `helm upgrade --reuse-values` may leave .Values.tls out. */}}
{{- $tls := .Values.tls | default dict }}
{{- if and (include "kvrelay.hasTls" .) (not $tls.existingSecret) }}
{{- $before := lookup "v1" "Secret" .Release.Namespace (include "kvrelay.name" (list $ "authority")) }}
{{- $authority := dict }}
{{- if $before }}
  {{- $authority = buildCustomCert (get $before.data "tls.crt") (get $before.data "tls.key") }}
{{- else }}
  {{- $authority = genCA (include "kvrelay.name" (list $ "authority")) 7300 }}
{{- end }}
{{- $service := include "kvrelay.name" (list $ "coordinator") }}
{{- $qualified := printf "%s.%s" $service .Release.Namespace }}
{{- $names := list $service $qualified (printf "%s.svc" $qualified) (include "kvrelay.serverName" .) "localhost" }}
{{- $names = concat $names ($tls.names | default list) }}
{{- $addresses := prepend ($tls.addresses | default list) "127.0.0.1" }}
{{- $member := genSignedCert $service $addresses $names ($tls.days | default 825 | int) $authority }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata: {{- include "kvrelay.metadata" (list $ "authority") | nindent 2 }}
data:
  tls.crt: {{ b64enc $authority.Cert }}
  tls.key: {{ b64enc $authority.Key }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata: {{- include "kvrelay.metadata" (list $ "tls") | nindent 2 }}
data:
  tls.crt: {{ b64enc $member.Cert }}
  tls.key: {{ b64enc $member.Key }}
  ca.crt: {{ b64enc $authority.Cert }}
{{- end }}
