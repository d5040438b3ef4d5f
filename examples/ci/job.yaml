apiVersion: spmdjob.dev/v1alpha1
kind: SPMDJob
metadata:
  name: train  # Each pipeline sets a name of its own.
spec:
  accelerator: v5e-16
  image: example.com/you/spmdjob-jax:0.1.0  # Only the dependencies: `--code` brings train.py.
  command: [python, train.py]
  startTimeoutSeconds: 1800
  # These two end the job and remove it, even if its runner is killed before it can.
  activeDeadlineSeconds: 7800
  ttlSecondsAfterFinished: 86400
