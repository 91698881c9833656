"""Stand-ins: small wheels that give llmkern's kernels the names of other packages."""
