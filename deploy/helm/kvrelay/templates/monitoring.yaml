{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "kvrelay.metadata" (list $ "metrics") | nindent 2 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "kvrelay.releaseLabels" . | nindent 6 }}
  podMetricsEndpoints:
    {{- $ports := list "http" }}
    {{- range max (include "kvrelay.ranks" (list $ "ctx")) (include "kvrelay.ranks" (list $ "gen")) | int | until }}
      {{- $ports = append $ports (include "kvrelay.sidePort" .) }}
    {{- end }}
    {{- range $ports }}
    - port: {{ . }}
      authorization:
        credentials: {name: {{ include "kvrelay.secret" $ | quote }}, key: KVRELAY_CLUSTER_SECRET}
      {{- if include "kvrelay.hasTls" $ }}
      {{- $secret := include "kvrelay.tlsSecret" $ | quote }}
      scheme: https
      tlsConfig:
        serverName: {{ include "kvrelay.serverName" $ }}
        ca: {secret: {name: {{ $secret }}, key: ca.crt}}
        cert: {secret: {name: {{ $secret }}, key: tls.crt}}
        keySecret: {name: {{ $secret }}, key: tls.key}
      {{- end }}
      relabelings:
        - {targetLabel: release, replacement: {{ $.Release.Name | quote }}}
        # The labels by which configs/alerts.yaml knows a worker's series.
        - {targetLabel: job, replacement: kvrelay}
        - targetLabel: role
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          regex: (ctx|gen)
        - targetLabel: worker
          sourceLabels: [role, __meta_kubernetes_pod_name]
          regex: .+;(.+)
    {{- end }}
{{- end }}
