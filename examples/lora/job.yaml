apiVersion: spmdjob.dev/v1alpha1
kind: SPMDJob
metadata:
  name: lora
spec:
  accelerator: v5e-8
  devicesPerHost: 4  # So it has two hosts.
  image: localhost/spmdjob-torch-xla:dev
  command: [python, examples/lora/train.py]
  mesh:
    - {name: fsdp, size: -1}
  # On a cluster this must be a place that all hosts share, such as gs://BUCKET/lora.
  checkpointDir: .cache/checkpoints/lora
