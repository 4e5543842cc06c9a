apiVersion: v1
kind: ConfigMap
metadata: {{- include "kvrelay.metadata" (list $ "config") | nindent 2 }}
data:
  cluster.yaml: | {{- include "kvrelay.config" . | nindent 4 }}
{{- if not .Values.existingSecret }}
{{- $before := lookup "v1" "Secret" .Release.Namespace (include "kvrelay.secret" .) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "kvrelay.metadata" (list $ "keys") | nindent 2 }}
data:
  {{- range list "KVRELAY_CLUSTER_SECRET" "KVRELAY_API_KEY" }}
  {{ . }}: {{ dig "data" . (randAlphaNum 40 | b64enc) $before | quote }}
  {{- end }}
{{- end }}
