"""Getting wheels to their users: package indexes and container images."""
