"""The one loop that runs a job on any backend, and its links to the supervisors."""
