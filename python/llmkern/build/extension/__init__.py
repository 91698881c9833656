"""Building someone else's CUDA project, unmodified, with its own backend.

`recipe` reads the project and `planning` decides on the builds. For each, `workspace` lays out a
machine that seems to have CUDA and the GPUs, and `backend` runs the project there. `finish` makes
its wheel portable, and `verify` refuses one that would not load. `inside/` runs within the build.
"""
