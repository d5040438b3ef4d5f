apiVersion: spmdjob.dev/v1alpha1
kind: SPMDJob
metadata:
  name: flax
spec:
  accelerator: cpu
  hosts: 2
  devicesPerHost: 2
  mesh: [{name: data, size: -1}, {name: model, size: 2}]
  # --local ignores it. On a cluster, name an image that has this script, Flax, Optax and Orbax.
  image: example.com/flax:1
  command: [python, examples/flax/train.py]
  # Enough for --local. On a cluster, name a bucket, or a volume that `template` mounts on all hosts.
  checkpointDir: /tmp/spmdjob-flax-example
