"""The user's training loop, as the runtime sees it. Start at `training.py`."""
