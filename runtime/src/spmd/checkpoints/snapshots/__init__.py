"""Copies of the state in memory that outlives the process. Start at `keeper.py`."""
