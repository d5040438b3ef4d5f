"""Why an attempt ended, what that costs, and what the next one needs."""
