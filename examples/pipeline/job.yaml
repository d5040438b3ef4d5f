apiVersion: spmdjob.dev/v1alpha1
kind: SPMDJob
metadata:
  name: pipeline
spec:
  accelerator: v4-16  # 2 hosts with 4 chips each
  slices: 2
  image: localhost/spmdjob-jax:dev
  command: [python, -m, examples.pipeline.train]
  mesh:
    - {name: stage, size: 2}  # The first axis is the one that crosses slices.
    - {name: data, size: -1}
    - {name: model, size: 2}
  # Enough for --local. On a cluster, name a bucket, or a volume that `template` mounts on all hosts.
  checkpointDir: /tmp/spmdjob-pipeline-example
