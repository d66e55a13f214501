images:
  # Pulls every image below from this registry, such as registry.example.com/ml. Only the last part of each name is kept.
  registry: ""
  operator: finetune-operator:0.2.0
  # Also runs the prepare pod of every job.
  cpu: finetune-trainer:0.2.0-cpu
  nvidia: finetune-trainer:0.2.0-cuda12
  # Used for Blackwell GPUs.
  nvidiaCuda13: finetune-trainer:0.2.0-cuda13
  amd: finetune-trainer:0.2.0-rocm
  # The same images with vLLM added, for GRPO jobs. If one is empty, those jobs use the built-in sampler on its GPUs.
  nvidiaVllm: finetune-trainer:0.2.0-cuda12-vllm
  nvidiaCuda13Vllm: finetune-trainer:0.2.0-cuda13-vllm
  amdVllm: finetune-trainer:0.2.0-rocm-vllm
  pullPolicy: IfNotPresent
  # Image pull Secrets, such as [{name: my-registry}]. They must exist in this namespace and in the jobs' namespaces.
  pullSecrets: []

# The namespaces in which the operator manages jobs. If it is empty, the operator manages all of them.
namespaces: []

# Runtime classes, tolerations, more GPU models and pools scaled to zero: see docs/gpus.md.
# gpus.networks configures pods for a fast network: see docs/networks.md, and the values files in networks/.
gpus: {}

# Defaults for jobs that do not set their own: pod, cacheUri, queue and podSecurityContext. See docs/platform.md.
defaults: {}
# Defaults for each namespace, such as {team-a: {queue: research}}. These override `defaults`.
namespaceDefaults: {}

# A job fails once this many attempts in a row end without a new checkpoint, even if none counted against maxRestarts.
maxSetbacks: 20

operator:
  # One replica is the leader. If it fails, another takes over in about 15 seconds.
  replicas: 1
  logLevel: info
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

trainer:
  # Set this to null on OpenShift, which assigns its own security context.
  podSecurityContext:
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
  prepareResources:
    requests: {cpu: 250m, memory: 1Gi}

# What a job may ask for: see docs/security.md.
security:
  allowRemoteCode: true
  # Whether a job may have spec.code and grader functions. If it is not set, it follows allowRemoteCode.
  # allowGraderCode: true
  allowCustomImages: true
  allowedServiceAccounts: []
  # The folders that jobs may mount with hostPath. Each entry also allows everything below it.
  allowedHostPaths: []

# Who ran a job: see docs/security.md.
submitter:
  # Installs the admission policy that checks a job's submitter. Without it, no submitter is recorded.
  record: true
  # The users who may create a job in someone else's name, such as system:serviceaccount:velero:velero.
  restorers: []

# All timing values are in seconds.
timing:
  # The time from SIGTERM to SIGKILL, in which the last step and its checkpoint must finish. If it is not set, a job
  # gets 120, or up to 3600 if its plan needs longer.
  # gracePeriod: 120
  # How long a node is NotReady before its pod counts as lost.
  nodeLoss: 10
  # After one pod stops, how long to wait for the other pods or the node controller to report the root cause.
  settle: 70
  # The backoff after the first crash. It doubles with each crash, up to five minutes.
  backoff: 10
  # How long pods stay unschedulable before another pool is considered.
  replan: 30
  # How long an attempt without a Kueue queue may hold nodes while some of its pods are still unscheduled.
  partlyScheduled: 120
  # Replaces partlyScheduled, if it is longer, in a pool from gpus.pools or while nodes are joining the cluster.
  nodeBoot: 900
  # How long a missing image, Secret or volume may keep a container from starting before the job fails.
  containerStart: 600
  # How long a larger size must have had room before a job with resources.maxGpus grows to it.
  resize: 300
  # The time between polls of a job's progress.
  progress: 5

networkPolicy:
  # Lets only trainer pods reach the ranks' ports. It covers `namespaces`, or the chart's own namespace if that is empty.
  enabled: true
  # Additional namespaces that run jobs and need the policy.
  extraNamespaces: []

monitors:
  # PodMonitors of the Prometheus Operator, for the operator and for each job's rank 0.
  enabled: false
  labels: {}

dashboard:
  # A ConfigMap with a Grafana dashboard. Grafana's sidecar finds it by these labels.
  enabled: false
  labels: {grafana_dashboard: "1"}

testing:
  # Runs a GPU plan on CPU, to test placement on nodes that only claim to have GPUs.
  trainOnCpu: false
