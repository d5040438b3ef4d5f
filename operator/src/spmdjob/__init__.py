"""Run one JAX or PyTorch/XLA program on many hosts."""
