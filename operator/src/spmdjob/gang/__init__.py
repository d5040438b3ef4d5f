"""Everything that is decided about a job's hosts, as pure functions. Start with `decide.py`."""
