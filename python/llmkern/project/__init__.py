"""A project's matrix file, what a request builds from it, and the template for a new one."""
