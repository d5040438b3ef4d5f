apiVersion: v2
name: spmdjob
description: Run one JAX or PyTorch/XLA program on many hosts.
type: application
version: 0.1.0
appVersion: 0.1.0
# The CRD's rules use CEL's optional fields and string formatting.
kubeVersion: ">=1.30.0-0"
