image:
  # Where you pushed the image of deploy/Dockerfile.
  repository: zerod
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Secrets that exist, each made from the folder of that name of `zerod credentials`.
secrets:
  coordinator: zerod-coordinator
  worker: zerod-worker
  # For the coordinator's probes.
  viewer: zerod-viewer

# Where models, data and results are. Set this or `shared`, or both.
objectStore:
  # Such as s3://BUCKET/PREFIX.
  roots: []
  # A Secret that exists, whose keys are variables: AWS_ACCESS_KEY_ID, AWS_ENDPOINT_URL and so on.
  secretName: ""
  # Or an account of the workers' to which the cloud gives the rights.
  serviceAccountName: ""

# A ReadWriteMany claim that exists.
shared:
  claimName: ""
  mountPath: /shared

coordinator:
  storage:
    size: 10Gi
    # Empty: the cluster's default.
    className: ""
  serviceType: ClusterIP
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []

# The time that a worker gets, when its pod is to end, to finish a step and save.
drainSeconds: 600

# Only workers may connect to workers, since the traffic between them is not encrypted.
networkPolicy: true

# Each set is a Deployment. A pod has one worker for each of its GPUs, or one on the CPU.
workers:
  cpu:
    replicas: 2
    device: cpu
    resources:
      requests: {cpu: "2", memory: 8Gi}
      limits: {cpu: "2", memory: 8Gi}
  gpu:
    replicas: 0
    device: cuda
    imageSuffix: -cuda
    resources:
      # All of a node's GPUs: NCCL cannot use NVLink between pods.
      requests: {cpu: "32", memory: 512Gi}
      limits: {memory: 512Gi, nvidia.com/gpu: 8}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    # A set also takes nodeSelector, and env (for HF_TOKEN, say).
