"""What the clients of a cluster and of ssh hosts share. It loads neither one's libraries."""
