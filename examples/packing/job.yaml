apiVersion: spmdjob.dev/v1alpha1
kind: SPMDJob
metadata:
  name: packing
spec:
  accelerator: cpu
  hosts: 4
  # On a cluster, add datasets, grain and transformers to this image.
  image: localhost/spmdjob-jax:dev
  command: [python, examples/packing/train.py]
  # Enough for --local. On a cluster, name a bucket, or a volume that `template` mounts on all hosts.
  checkpointDir: .cache/checkpoints/packing
