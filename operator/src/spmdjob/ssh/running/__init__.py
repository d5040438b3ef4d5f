"""The backend of the loop, and which command gets to run it."""
