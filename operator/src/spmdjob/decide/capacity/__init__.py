"""Whether a job may have hosts, and where they are."""
