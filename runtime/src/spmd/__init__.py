"""The runtime for a training script: start-up, meshes, feeding and checkpoints.

Import from `spmd.jax` or `spmd.torch`. The names in their `__all__`, as the manual shows them, are
the only ones that later releases keep. Every other module is private, whatever its name: those
outside the two need only NumPy, and hold the rules that both share.
"""
