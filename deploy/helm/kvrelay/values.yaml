# The cluster's YAML file, which docs/configuration.md describes. The chart adds the addresses and
# ports. Coordinators find the workers by DNS, or in etcd if you set `disagg_cluster` here.
config:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  engine: vllm  # or sglang or kvrelay; the workers' image must match
  # roles: fixed  # or flexible, which is the default wherever any worker can give the same answers
  drain_timeout_ms: 120000  # the pods' grace period follows it
  log_format: json
  context_servers:
    router: {type: kv_cache_aware}
  generation_servers:
    router: {type: load_balancing}

# Build them from deploy/Containerfile. None is published.
images:
  coordinator: ""
  worker: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The name of a Secret of yours. It needs the keys KVRELAY_CLUSTER_SECRET and KVRELAY_API_KEY, and
# may have KVRELAY_ETCD_PASSWORD and HF_TOKEN. If this is empty, the chart draws the first two at
# random and keeps them through upgrades. Tools that run `helm template` cannot keep them.
existingSecret: ""

# The name of a Secret of yours that holds the tenants' keys. Coordinators get it as the folder
# /etc/kvrelay-tenants, for `api_key_file` in config.tenants.
tenantKeysSecret: ""

# Encrypts every connection, as docs/tls.md describes. KV then crosses nodes by RDMA only with
# `config.tls.trusted_fabric: true`.
tls:
  enabled: true
  # The name of a Secret of yours with the keys tls.crt, tls.key and ca.crt, as cert-manager makes.
  # If this is empty, the chart makes an authority and keeps it through upgrades, each of which
  # renews the certificate. Tools that run `helm template` cannot keep it.
  existingSecret: ""
  # The chart's own certificate is for the coordinators' Service, for localhost, and for these.
  names: []
  addresses: []
  days: 825

# What all pods have. `coordinator`, `ctx` and `gen` may each set any of these too. There a map is
# merged into the one here, and a list replaces it.
pods:
  env: {}  # NAME: value
  resources: {}
  volumes: []  # for a model's folder, say, or etcd's certificates
  volumeMounts: []
  annotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  serviceAccountName: ""
  securityContext:
    runAsNonRoot: true
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}  # for RDMA, see docs/deployment.md
    seccompProfile: {type: RuntimeDefault}
  # An upgrade starts a new pod before it stops an old one, so it needs a spare GPU for each role.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  startupSeconds: 1800  # how long a pod may take to fetch and load its model

coordinator:
  replicas: 2
  resources:
    requests: {cpu: 1, memory: 512Mi}
  # How long a pod that is told to stop still takes requests, while the Service stops sending them.
  stopDelaySeconds: 10
  service: {type: ClusterIP, port: 8000, annotations: {}}

ctx:
  replicas: 1  # with autoscaling, the least
  maxReplicas: 8
  gpus: 1

gen:
  replicas: 1
  maxReplicas: 8
  gpus: 1

gpuResource: nvidia.com/gpu
clusterDomain: cluster.local
# How long the cluster's DNS may give an old answer. An upgrade waits this long after a new worker
# is ready, so that every coordinator has found it before an old one stops.
dnsCacheSeconds: 30

autoscaling:
  # none; keda, which asks the coordinators; or hpa, which needs an adapter for external metrics.
  kind: none
  scaleDownSeconds: 300  # how long fewer workers must have been wanted before one is removed

# Lets only this release's pods reach the workers.
networkPolicy:
  enabled: true
  alsoFrom: []  # NetworkPolicy peers, such as Prometheus's namespace

# For the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
