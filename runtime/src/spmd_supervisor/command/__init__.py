"""The user's command: its environment, its processes, its output, and how it ends."""
