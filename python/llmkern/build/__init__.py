"""Building wheels: the PEP 517 backend, the builders, and packing."""
