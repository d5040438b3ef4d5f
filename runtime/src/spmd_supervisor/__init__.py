"""Runs the user's command on one host, as the operator orders, and reports what becomes of it.

It decides nothing. It runs under the training image's own Python, so it uses only the standard
library of Python 3.9. The start-up hook imports this package into every Python process of the
command, and `spmd` imports `joining` from it, so this file stays empty.
"""
