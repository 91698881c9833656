"""Compilers for a CUDA version, locked or the system's own, and the cache that holds them."""
