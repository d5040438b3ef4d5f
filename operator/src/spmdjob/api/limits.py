"""What the client and the command's --help both state. With no imports, to keep --help quick."""

# How many hosts' logs are read unless the caller says. Each takes a connection to the API server.
MAX_HOSTS_FOLLOWED = 64
