{{- /* The coordinator says how many workers it wants, so the target is 1 for each replica. */}}
{{- $kind := .Values.autoscaling.kind }}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" .Values.autoscaling.scaleDownSeconds) }}
{{- range $role := list "ctx" "gen" }}
{{- $own := get $.Values $role }}
{{- if eq $kind "hpa" }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "kvrelay.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "kvrelay.name" (list $ $role) }}}
  minReplicas: {{ $own.replicas }}
  maxReplicas: {{ $own.maxReplicas }}
  behavior: {{ toJson $behavior }}
  metrics:
    - type: External
      external:
        metric:
          name: kvrelay_coordinator_wanted_workers
          selector:
            matchLabels: {role: {{ $role }}, release: {{ $.Release.Name | quote }}}
        target: {type: AverageValue, averageValue: "1"}
{{- else if eq $kind "keda" }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "kvrelay.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ include "kvrelay.name" (list $ $role) }}}
  minReplicaCount: {{ $own.replicas }}
  maxReplicaCount: {{ $own.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{ toJson $behavior }}
  triggers:
    - type: metrics-api
      metricType: AverageValue
      authenticationRef: {name: {{ include "kvrelay.name" (list $ "coordinator") }}}
      metadata:
        url: http{{ if include "kvrelay.hasTls" $ }}s{{ end }}://{{ include "kvrelay.host" (list $ "coordinator") }}:{{ $.Values.coordinator.service.port }}/cluster_info
        valueLocation: wanted_workers.{{ $role }}
        targetValue: "1"
        authMode: bearer
{{- end }}
{{- end }}
{{- if eq $kind "keda" }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata: {{- include "kvrelay.metadata" (list $ "coordinator") | nindent 2 }}
spec:
  secretTargetRef:
    - {parameter: token, name: {{ include "kvrelay.secret" . | quote }}, key: KVRELAY_API_KEY}
    {{- if include "kvrelay.hasTls" . }}
    - {parameter: ca, name: {{ include "kvrelay.tlsSecret" . | quote }}, key: ca.crt}
    {{- end }}
{{- end }}
