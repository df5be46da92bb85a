image:
  # No image is published. Build the Containerfile and push it where the cluster can pull it.
  repository: stanchion
  tag: ""  # the chart's appVersion. Put yours in quotes, or YAML reads 1.10 as 1.1
  pullPolicy: IfNotPresent
imagePullSecrets: []

model: HuggingFaceTB/SmolLM2-135M-Instruct
# More flags for `stanchion serve`, such as ["--max-model-len=8192"]. The chart sets --port and
# --shutdown-timeout, and its probes speak plain HTTP.
args: []
env: []
# A Secret whose keys become variables, such as VLLM_API_KEY and HF_TOKEN.
existingSecret: ""

# Pods, each a server with its own cache volume.
replicaCount: 1
# For a GPU, use the gpu image and add `nvidia.com/gpu: 1` to the limits. On a CPU, the KV cache
# takes half of the memory that the weights leave under the limit.
resources:
  requests:
    cpu: "2"
    memory: 4Gi
  limits:
    memory: 4Gi

drain:
  # A pod that is to stop first serves on for this long, while the Service stops sending to it.
  delaySeconds: 5
  # Then its open requests have this long to finish.
  seconds: 60

# Mounted at /cache: downloaded weights, compiled GPU kernels, and KV pages if `args` has
# --kv-cache-dir=/cache/kv.
cache:
  persistent: true  # false keeps it only as long as the pod
  size: 50Gi
  storageClassName: ""
  existingClaim: ""  # one claim for all pods, in place of one for each

service:
  type: ClusterIP
  port: 8000

podAnnotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "8000"
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # Or every start would walk the cache, and open its private files to the group.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
