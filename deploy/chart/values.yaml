# docs/deployment.md says what the chart needs.

# The image of deploy/Dockerfile, where the cluster can pull it.
image: shardrec:cpu
imagePullSecrets: []

# Where versions, uploads and the files of jobs are kept.
storageUrl: s3://shardrec/home
# What each pod may keep of them on its node's disk, beside what it is using.
cacheGB: 20

# An existing Secret. It needs the keys `database` (PostgreSQL's URL), `ray`, `admin` and `api`.
# `events`, `aws-access-key-id` and `aws-secret-access-key` are optional.
secret: shardrec
# For a cloud role in place of those keys.
serviceAccountName: ""
# For all pods, as a container's `env`: AWS_REGION and AWS_ENDPOINT_URL, for example.
env: []

api:
  replicas: 2
  # Other prefixes that jobs may read.
  allowUrls: []
  # For the servers and the Ray nodes, such as a SHARDREC_CONNECTION_NAME.
  env: []
  resources: {requests: {cpu: 500m, memory: 2Gi}}

inference:
  replicas: 2
  workers: 1
  resources: {requests: {cpu: "1", memory: 2Gi}}

ray:
  head:
    resources: {limits: {cpu: "2", memory: 8Gi}}
  workers:
    # For GPUs, name the CUDA image here and add `nvidia.com/gpu` to the limits.
    image: ""
    minReplicas: 2
    maxReplicas: 16
    resources: {limits: {cpu: "2", memory: 8Gi}}
    nodeSelector: {}
    tolerations: []
