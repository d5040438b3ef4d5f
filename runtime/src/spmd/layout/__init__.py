"""Which device goes where in a mesh."""
