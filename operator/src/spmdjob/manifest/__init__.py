"""Reads the job in a file as people write it, or says on which line it is wrong, and the fix."""
