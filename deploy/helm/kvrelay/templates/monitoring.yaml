{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "kvrelay.metadata" (list $ "metrics") | nindent 2 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "kvrelay.releaseLabels" . | nindent 6 }}
  podMetricsEndpoints:
    {{- range list "http" "side" }}
    - port: {{ . }}
      authorization:
        credentials: {name: {{ include "kvrelay.secret" $ | quote }}, key: KVRELAY_CLUSTER_SECRET}
      relabelings:
        - {targetLabel: release, replacement: {{ $.Release.Name | quote }}}
    {{- end }}
{{- end }}
