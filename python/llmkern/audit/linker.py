"""Whether a library would load, worked out from files by the rules of glibc's dynamic loader."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Literal

from auditwheel.lddtree import load_ld_paths
from auditwheel.libc import Libc

from llmkern.audit.linkage import DRIVER_LIBRARY, DRIVER_SYMBOL, TORCH_SYMBOL, Linkage
from llmkern.runtime.errors import MalformedError

# What `import torch` loads, in its folder `lib`. The rest are what these need.
TORCH_ROOTS = "libtorch_global_deps.so", "libtorch_python.so"


@dataclass(frozen=True)
class Unmet:
    """Something that `user` cannot load without, and does not get."""

    kind: Literal["library", "version", "symbol"]
    name: str
    user: Linkage
    supplier: Linkage | None = None  # For a version, the library that should have had it.

    @property
    def is_the_drivers(self) -> bool:
        pattern = DRIVER_SYMBOL if self.kind == "symbol" else DRIVER_LIBRARY
        return bool(pattern.match(self.name))


@dataclass(frozen=True)
class Resolution:
    # All that it brings into the process or finds there, by the names that it asks for.
    libraries: Mapping[str, Linkage]
    unmet: tuple[Unmet, ...]  # In the order in which the loader would meet them.


@dataclass(frozen=True)
class Linker:
    """A process of this Python, into which libraries are loaded on paper. Nothing is run."""

    library_path: Sequence[str] = ()  # The folders of LD_LIBRARY_PATH.
    # Found if all else fails. Many packages load NVIDIA's wheels by their paths beforehand.
    fallback: Mapping[str, Path] = field(default_factory=dict)
    _loaded: Mapping[str, Linkage] = field(default_factory=dict)
    _files: dict[Path, Linkage] = field(default_factory=dict, repr=False)

    def read(self, path: Path) -> Linkage:
        """Linkers that derive from one another read each file once."""
        if path not in self._files:
            self._files[path] = Linkage.read(path)
        return self._files[path]

    def after(self, *paths: Path) -> "Linker":
        """This process once it has loaded `paths`, with their symbols visible to all."""
        linker = self
        for path in paths:
            found = linker._search(path, _python())[0]
            linker = replace(linker, _loaded={**linker._loaded, **found})
        return linker

    def after_torch(self, torch: Path) -> "Linker":
        """This process once it has imported the torch in that folder."""
        return self.after(*filter(Path.is_file, (torch / "lib" / name for name in TORCH_ROOTS)))

    def resolve(self, path: Path) -> Resolution:
        """What `import` or ctypes would make of `path`. Both bind every symbol at once."""
        libraries, unmet = self._search(path, _python())
        scope = [*_python().values(), *libraries.values(), *self._loaded.values()]
        for name, library in libraries.items():
            if name in self._loaded or name in _python():
                continue
            for needed, versions in library.needed_versions.items():
                if (supplier := libraries.get(needed)) and supplier.versions:
                    lacking = (version for version in versions if version not in supplier.versions)
                    unmet += (Unmet("version", version, library, supplier) for version in lacking)
            symbols = library.imports
            for supplier in scope:
                if symbols and supplier is not library:
                    symbols -= supplier.exports
            unmet += (Unmet("symbol", symbol, library) for symbol in sorted(symbols))
        order = "library", "version", "symbol"
        return Resolution(libraries, tuple(sorted(unmet, key=lambda u: order.index(u.kind))))

    def _search(
        self, path: Path, program: Mapping[str, Linkage]
    ) -> tuple[dict[str, Linkage], list[Unmet]]:
        """Breadth first, so that the first library to ask for a name decides which file it is."""
        root = self.read(path)
        libraries, unmet = {root.soname or str(path): root}, []
        pending = [(root, list(program.values())[:1])]
        for user, parents in pending:
            for name in user.needed:
                if name in libraries:
                    continue
                found = program.get(name) or self._loaded.get(name)
                if found := found or next(self._candidates(name, user, parents), None):
                    libraries[name] = found
                    pending.append((found, [user, *parents]))
                else:
                    unmet.append(Unmet("library", name, user))
        return libraries, unmet

    def _candidates(self, name: str, user: Linkage, parents: list[Linkage]) -> Iterator[Linkage]:
        inherited = [] if user.runpath else [user, *parents]
        folders = [
            *(f for library in inherited if not library.runpath for f in folders_of(library)),
            *self.library_path,
            *(folders_of(user) if user.runpath else ()),
            *load_ld_paths(Libc.GLIBC)["conf"],
        ]
        paths = [Path(name)] if "/" in name else [Path(folder, name) for folder in folders]
        for path in filter(os.path.isfile, [*paths, self.fallback.get(name, Path())]):
            try:
                found = self.read(path)
            except MalformedError:
                continue
            if found.processor == user.processor:
                yield found


def library_path() -> list[str]:
    """This process's LD_LIBRARY_PATH, in which an empty entry means the current folder."""
    value = os.environ.get("LD_LIBRARY_PATH")
    return [folder or "." for folder in re.split("[:;]", value)] if value else []


def folders_of(library: Linkage) -> list[str]:
    """Those that the library itself names for its needs."""
    origin = str(library.path.parent)
    folders = library.runpath or library.rpath
    return [re.sub(r"\$ORIGIN|\$\{ORIGIN\}", lambda _: origin, folder) for folder in folders]


def missing_from_torch(libraries: Sequence[Path], torch: Path) -> dict[Path, list[str]]:
    """The libraries that want symbols which the torch in that folder lacks, with those symbols."""
    own = {file.name: file for file in (torch / "lib").glob("*.so*")}
    # A package may load one of its libraries before another.
    offered = {name for library in libraries for name in Linkage.read(library).exports}
    linker = Linker(fallback=own).after_torch(torch)
    missing: dict[Path, list[str]] = {}
    for library in libraries:
        for lack in linker.resolve(library).unmet:
            if lack.kind == "symbol" and TORCH_SYMBOL.match(lack.name) and lack.name not in offered:
                missing.setdefault(library, []).append(lack.name)
    return missing


@cache
def _python() -> Mapping[str, Linkage]:
    """The interpreter, and then the libraries that it brings."""
    return Linker(library_path())._search(Path(sys.executable).resolve(), {})[0]
