apiVersion: spmdjob.dev/v1alpha1
kind: SPMDJob
metadata:
  name: pipeline-torch
spec:
  accelerator: v3-8
  slices: 2  # One for each stage.
  islands: true
  image: localhost/spmdjob-torch-xla:dev
  # Leave --check out for a model that is too large for one host.
  command: [python, examples/pipeline-torch/train.py, --check]
  mesh:
    - {name: fsdp, size: -1}  # Of one island.
  # On a cluster this must be a place that all hosts share, such as gs://BUCKET/pipeline-torch.
  checkpointDir: .cache/checkpoints/pipeline-torch
