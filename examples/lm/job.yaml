apiVersion: spmdjob.dev/v1alpha1
kind: SPMDJob
metadata:
  name: lm
spec:
  accelerator: v5e-16  # 4 hosts with 4 chips each
  image: localhost/spmdjob-jax:dev
  command: [python, examples/lm/train.py]
  mesh:
    - {name: data, size: -1}
    - {name: model, size: 2}
