"""Scripts that run inside the project's build, in its Python, and import nothing of llmkern."""
