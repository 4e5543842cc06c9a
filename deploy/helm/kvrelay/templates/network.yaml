{{- $service := .Values.coordinator.service }}
apiVersion: v1
kind: Service
metadata: {{- include "kvrelay.metadata" (list $ "coordinator") | nindent 2 }}
  annotations: {{ toJson $service.annotations }}
spec:
  type: {{ $service.type }}
  selector: {{- include "kvrelay.labels" (list $ "coordinator") | nindent 4 }}
  ports:
    - {name: http, port: {{ $service.port }}, targetPort: http}
{{- range $role := list "ctx" "gen" }}
---
# Headless, so that its name stands for the address of every worker that is ready.
apiVersion: v1
kind: Service
metadata: {{- include "kvrelay.metadata" (list $ $role) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "kvrelay.labels" (list $ $role) | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvrelay.metadata" (list $ "workers") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvrelay.releaseLabels" . | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [ctx, gen]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "kvrelay.releaseLabels" . | nindent 14 }}
        {{- with .Values.networkPolicy.alsoFrom }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
