image:
  # Required. No image is published: build it with `make images` and push it to your own registry.
  # Each training pod also pulls it, to copy the supervisor.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# For the operator's own pods. A job names its own in `template.spec.imagePullSecrets`.
imagePullSecrets: []

# One replica decides and the others stand by. Training goes on while there is none.
replicas: 2

# DEBUG, INFO, WARNING or ERROR.
logLevel: INFO

resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 1Gi

nodeSelector: {}
tolerations: []
# Default: the replicas prefer different nodes.
affinity: {}
priorityClassName: ""
podAnnotations: {}
