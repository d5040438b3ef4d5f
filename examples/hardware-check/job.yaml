apiVersion: spmdjob.dev/v1alpha1
kind: SPMDJob
metadata:
  name: hardware-check
spec:
  accelerator: v5e-16  # Yours.
  slices: 2  # 1 leaves out the check across slices.
  image: localhost/spmdjob-jax:dev  # Yours, of the tpu variant.
  command: [python, examples/hardware-check/check.py]
  restart: {maxRestarts: 1}  # The check fails once, on purpose.
  startTimeoutSeconds: 3600
  progress: {timeoutSeconds: 300, firstStepTimeoutSeconds: 600}
