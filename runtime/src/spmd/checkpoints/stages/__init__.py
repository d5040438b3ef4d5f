"""Checkpoints of a pipeline, whose islands each hold another part of the state."""
