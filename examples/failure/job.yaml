apiVersion: spmdjob.dev/v1alpha1
kind: SPMDJob
metadata:
  name: fit
spec:
  accelerator: cpu
  hosts: 3
  image: localhost/spmdjob-jax:dev
  command: [python, examples/failure/train.py]
  # Enough for --local. On a cluster, name a bucket, or a volume that `template` mounts on all hosts.
  checkpointDir: .cache/failure-demo
