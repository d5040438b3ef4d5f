"""The supervisor's side of a standby: whether there can be one, and its processes."""
