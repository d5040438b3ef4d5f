"""What a supervisor says and hears: its setup, orders and reports, and its command's notes.

The start-up hook imports this package into every Python process, so this file stays empty.
"""
