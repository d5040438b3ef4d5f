"""The ssh backend: each host is a machine that has only sshd and Python."""
