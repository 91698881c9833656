"""The files that the toolkit brings beside its Python: locks, Dockerfiles and `csrc/common`."""

from pathlib import Path

from llmkern.runtime import sources
from llmkern.runtime.errors import ToolchainError


def root() -> Path:
    """The folder with those files, inside the install or else in the checkout."""
    package = Path(__file__).parents[1]
    if found := sources.root_of(package):
        return found
    raise ToolchainError(f"{package} has lost the sources that it came with.", fix="Reinstall it.")
