"""When to save, when to stop, and what a resume may change. A framework does the writing."""
