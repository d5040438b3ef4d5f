apiVersion: spmdjob.dev/v1alpha1
kind: SPMDJob
metadata:
  name: resume
spec:
  accelerator: cpu
  hosts: 4
  image: localhost/spmdjob-jax:dev
  command: [python, examples/resume/train.py]
  # Enough for --local. On a cluster, name a bucket, or a volume that `template` mounts on all hosts.
  checkpointDir: /tmp/spmdjob-resume-example
