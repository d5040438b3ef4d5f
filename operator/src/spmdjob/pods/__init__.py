"""How Kubernetes spells a job: building its objects, and reading their status. No I/O."""
