"""The local backend: each host is a supervisor process on this machine."""
