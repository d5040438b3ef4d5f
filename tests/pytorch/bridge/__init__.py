"""A stand-in for libtpu, on which an unchanged torch_xla runs as several hosts on the CPU.

torch_xla's own CPU client cannot join other processes. Given TPU_LIBRARY_PATH, it loads
`plugin.cc` instead, which claims the devices of a real TPU topology and keeps their buffers in
host memory. It hands every program to `sidecar.py`, a JAX CPU client that reaches the other hosts'
sidecars through Gloo. This shows what is computed, and nothing about a TPU's speed or rounding.
"""
