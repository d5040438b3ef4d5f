"""A stand-in for libtpu, on which an unchanged torch_xla runs as several hosts on the CPU.

torch_xla's own CPU client cannot join other processes. So `start` gives it the PJRT plugin in
`plugin/`, which claims a TPU's devices and keeps their buffers in the script's process. The plugin
hands every program to `sidecar`, a process with JAX's CPU client, which reaches the other hosts'
sidecars through Gloo. This shows what is computed, and nothing about a TPU's speed or rounding.

Only the sidecar's process imports JAX.
"""
