"""What a job will ask for and how it will use it, worked out with the runtime's own code. Pure."""
