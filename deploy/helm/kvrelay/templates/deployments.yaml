{{- range $role := list "coordinator" "ctx" "gen" }}
{{- $this := list $ $role }}
{{- $isWorker := ne $role "coordinator" }}
{{- $hasSidePort := and $isWorker (include "kvrelay.hasSidePort" $this) }}
{{- $ranks := $hasSidePort | empty | ternary "0" (include "kvrelay.ranks" $this) | int | until }}
{{- $own := mergeOverwrite (deepCopy $.Values.pods) (get $.Values $role) }}
{{- $image := $isWorker | ternary "worker" "coordinator" }}
{{- $resources := $own.resources }}
{{- if $own.gpus }}
  {{- $resources = merge (dict "limits" (dict $.Values.gpuResource $own.gpus)) $resources }}
{{- end }}
{{- $section := get (dict "ctx" "context_servers" "gen" "generation_servers") $role }}
{{- $drainMs := dig $section "drain_timeout_ms" $.Values.config.drain_timeout_ms $.Values.config }}
{{- $secrets := dict }}
{{- if include "kvrelay.hasTls" $ }}{{ $_ := set $secrets "kvrelay-tls" (include "kvrelay.tlsSecret" $) }}{{ end }}
{{- if and $.Values.tenantKeysSecret (not $isWorker) }}{{ $_ := set $secrets "kvrelay-tenants" $.Values.tenantKeysSecret }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvrelay.metadata" $this | nindent 2 }}
spec:
  {{- if or (not $isWorker) (eq $.Values.autoscaling.kind "none") }}
  replicas: {{ $own.replicas }}
  {{- end }}
  {{- if $isWorker }}
  minReadySeconds: {{ add $.Values.dnsCacheSeconds 5 }}
  {{- end }}
  progressDeadlineSeconds: {{ add $own.startupSeconds 600 }}
  strategy:
    rollingUpdate: {{ toJson $own.rollingUpdate }}
  selector:
    matchLabels: {{- include "kvrelay.labels" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvrelay.labels" $this | nindent 8 }}
      annotations:
        checksum/config: {{ include "kvrelay.config" $ | sha256sum | quote }}
        {{- with $own.annotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      terminationGracePeriodSeconds: {{ add (div $drainMs 1000) $own.stopDelaySeconds 30 }}
      # A Service called vllm would set VLLM_PORT, which vLLM reads as a setting.
      enableServiceLinks: false
      automountServiceAccountToken: false
      {{- range $key := list "serviceAccountName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $own $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with $.Values.images.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: {{ $role }}
          image: {{ get $.Values.images $image | required (printf "set images.%s: build it from deploy/Containerfile" $image) | quote }}
          imagePullPolicy: {{ $.Values.images.pullPolicy }}
          command: [kvrelay, {{ $role }}]
          args:
            - --config=/etc/kvrelay/cluster.yaml
            - --port=8000
            {{- if $isWorker }}
            - --advertised-host=$(POD_IP)
            {{- end }}
            {{- if $hasSidePort }}
            - --admin-port=9000
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            {{- range $ranks }}
            - {name: {{ include "kvrelay.sidePort" . }}, containerPort: {{ add 9000 . }}}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- $isOptional := dict "KVRELAY_CLUSTER_SECRET" false "KVRELAY_ETCD_PASSWORD" true "HF_TOKEN" true }}
            {{- if not $isWorker }}{{ $_ := set $isOptional "KVRELAY_API_KEY" false }}{{ end }}
            {{- range $key, $optional := $isOptional }}
            - name: {{ $key }}
              valueFrom:
                secretKeyRef: {name: {{ include "kvrelay.secret" $ | quote }}, key: {{ $key }}, optional: {{ $optional }}}
            {{- end }}
            {{- $env := $own.env }}
            {{- if and $isWorker (eq $.Values.config.engine "vllm") }}
              {{- $env = merge $env (dict "VLLM_HOST_IP" "$(POD_IP)") }}
            {{- else if and $isWorker (eq $.Values.config.engine "sglang") }}
              {{- $env = merge $env (dict "SGLANG_HOST_IP" "$(POD_IP)") }}
            {{- end }}
            {{- range $name, $value := $env }}
            - name: {{ $name | quote }}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | toJson }}
            {{- end }}
          {{- /* A worker whose engine has stalled fails /health, and only a restart mends it. A
                 coordinator fails it while it has no workers, which a restart would not mend. */}}
          {{- $alive := $isWorker | ternary "/health" "/live" }}
          startupProbe:
            {{- include "kvrelay.probe" (list $ $role $alive) | nindent 12 }}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: {{ div $own.startupSeconds 2 }}
          livenessProbe:
            {{- if $hasSidePort }}
            {{- /* vLLM's /health passes while its processes exist. Only a rank's side port knows
                   of a stall. */}}
            {{- $asked := list $ "is draining" 8000 }}
            {{- range $ranks }}{{ $asked = append $asked (add 9000 .) }}{{ end }}
            {{- include "kvrelay.askHealth" $asked | nindent 12 }}
            {{- else }}
            {{- include "kvrelay.probe" (list $ $role $alive) | nindent 12 }}
            {{- end }}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
          readinessProbe:
            {{- include "kvrelay.probe" (list $ $role "/health") | nindent 12 }}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 5
          {{- with $own.stopDelaySeconds }}
          lifecycle:
            preStop: {exec: {command: [sleep, {{ quote . }}]}}
          {{- end }}
          resources: {{ toJson $resources }}
          securityContext: {{ toJson $own.securityContext }}
          volumeMounts:
            - {name: config, mountPath: /etc/kvrelay, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            {{- range $name, $_ := $secrets }}
            - {name: {{ $name }}, mountPath: /etc/{{ $name }}, readOnly: true}
            {{- end }}
            {{- with $own.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap: {name: {{ include "kvrelay.name" (list $ "config") }}}
        # A container's own 64 MiB are too little for the ranks of one worker.
        - name: shm
          emptyDir: {medium: Memory}
        {{- range $name, $secret := $secrets }}
        - name: {{ $name }}
          secret: {secretName: {{ quote $secret }}}
        {{- end }}
        {{- with $own.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvrelay.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "kvrelay.labels" $this | nindent 6 }}
{{- end }}
