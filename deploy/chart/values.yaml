# Required: an image built from deploy/Dockerfile, with its tag. An engine joins only a service of its own version.
image: ""
imagePullSecrets: []

# The nodes that get a service. The example engine runs on the same ones.
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# Every pod runs in this group, which owns the store's folder. Its members can read and write all cached KV.
group: 2000
# For a cloud role that may use the shared tier. Blank is the namespace's default account.
serviceAccountName: ""
# Write "::" in a cluster with IPv6 only.
listenAddress: 0.0.0.0

store:
  # A folder on each node's local drive, made by `install -d -g GROUP -m 2770 FOLDER`.
  hostPath: /var/cache/kv
  # true has an init container make that folder. It is the only container that runs as root, with no capabilities.
  prepare: false

# The mount points of each node's drives, such as [/mnt/nvme0, /mnt/nvme1], over which the KV is spread. The store's
# folder then keeps only the index. Once a drive is mounted, run `install -d -g GROUP -m 2770 MOUNT_POINT`:
# store.prepare does not, since it cannot tell a drive from its empty mount point.
drives: []

# Sizes on each node. The memory limits of the service and of the engine are computed from the first two.
ramSize: 16GiB
stagingSize: 1GiB
diskSize: 100GiB # of all drives together; 0 is RAM only

# Other settings of docs/settings.md, for the service and the engines alike, such as {ttl: 14d}.
settings: {}

encryption:
  # A Secret of yours, and the entry in it that holds the file of keys. Blank stores plain KV.
  secretName: ""
  entry: keys

shared:
  # Such as s3://my-bucket/kv. Blank is no shared tier.
  url: ""
  # A Secret whose entries become variables, such as AWS_ACCESS_KEY_ID.
  credentialsSecret: ""
  # Variables that are no secret, such as {AWS_REGION: eu-west-1}.
  env: {}
  # For a file:// URL, the volume to mount at its path, such as {persistentVolumeClaim: {claimName: kv}}.
  volume: {}

# Runs `kvoffload gc --shared`, if there is a shared tier. Either limit may be blank.
gc:
  enabled: true
  schedule: "17 3 * * *"
  olderThan: 7d
  maxSize: ""
  memory: 4GiB # it holds the tier's listing

service:
  user: 2001
  port: 9410 # /metrics and /health
  cpu: 2 # requested, with no limit, since a throttled service delays every lookup
  ownMemory: 4GiB # besides ramSize and stagingSize
  priorityClassName: ""

monitoring:
  # The first two need the Prometheus Operator, and the third Grafana's sidecar for dashboards.
  serviceMonitor: false
  alerts: false
  dashboard: false
  # By which your Prometheus selects monitors and rules, such as {release: kube-prometheus-stack}.
  labels: {}

# An example of a vLLM that joins its node's service.
engine:
  enabled: false
  # A name on Hugging Face, or a folder under /models.
  model: ""
  # The volume to mount at /models, such as {persistentVolumeClaim: {claimName: models}}.
  modelVolume: {}
  replicas: 1
  user: 2000
  port: 8000
  gpus: 1
  cpu: 4
  ownMemory: 32GiB # what the engine needs without kvoffload, /dev/shm included
  shmSize: 8GiB
  args: [] # more flags of `vllm serve`
  env: [] # as in a pod, such as HF_TOKEN from a Secret
