"""The libraries in this environment that are tied to torch or to CUDA."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from llmkern.audit import elf
from llmkern.audit.linkage import TORCH_SYMBOL, Linkage
from llmkern.audit.linker import Linker, library_path
from llmkern.audit.variants import is_variant
from llmkern.doctor.distributions import Distribution, Distributions
from llmkern.runtime.errors import MalformedError


class Files:
    """What can be read before the driver and torch have answered."""

    def __init__(self) -> None:
        self.installed = Distributions()
        self.linker = Linker(library_path())
        homes = filter(None, [*map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")), sys.prefix])
        # Where else a package looks for NVIDIA's libraries, if no wheel has them.
        self.toolkit = {f.name: f for home in homes for f in Path(home).glob("lib*/lib[cn]*.so.*")}
        self.damaged: dict[Path, str] = {}
        self.tied = {package: list(self._tied(package)) for package in self.installed}

    def _tied(self, package: Distribution) -> Iterator[Linkage]:
        for path in package.libraries:
            try:
                if is_variant(path) or not elf.is_library(path):  # The loader checks variants.
                    continue
                library = self.linker.read(path)
            except FileNotFoundError:
                self.damaged[path] = "is gone"
            except (MalformedError, OSError):
                self.damaged[path] = "cannot be read, or is cut short"
            else:
                if library.calls_cuda or library.has_gpu_code or uses_torch(package, library):
                    yield library


def uses_torch(package: Distribution, library: Linkage) -> bool:
    """An extension that links none of torch's libraries can still use its symbols."""
    return library.needs_torch or bool(
        package.requirement_on("torch") and any(map(TORCH_SYMBOL.match, library.imports))
    )
