"""A job's other processes: finding them, and agreeing with them."""
