"""Carries decisions out on Kubernetes. It holds no policy."""
