"""The ssh connections. It loads no model, so that logins can begin before the rest loads."""
