"""Puts the supervisor, the runtime and the job's code in place before a host starts."""
