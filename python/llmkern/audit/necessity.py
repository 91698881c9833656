"""Whether a package can do without a library, which decides how grave that library's faults are."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from llmkern.audit.contents import Contents
from llmkern.audit.findings import Finding, are_fine
from llmkern.audit.imports import Imports
from llmkern.audit.library import LibraryReport
from llmkern.audit.variants import is_variant


class Necessity:
    def __init__(
        self, contents: Contents, libraries: Mapping[Path, LibraryReport], imports: Imports
    ) -> None:
        self._contents, self._libraries, self._imports = contents, libraries, imports

    def weigh(
        self, findings: Mapping[Path, Sequence[Finding]], *, on_gpu: bool
    ) -> Iterator[Finding]:
        """Each library's findings, in which an error stays one only if it stops the package.

        `on_gpu` says that they are all about the kernels on one GPU.
        """
        sound = [file for file in findings if are_fine(findings[file])]
        if on_gpu:
            sound = [file for file in sound if self._libraries[file].kernels]
        for file, found in findings.items():
            for finding in found:
                if finding.severity == "error" and (sound or not on_gpu) and not is_variant(file):
                    finding = self._excused(finding, file, sound, on_gpu)
                yield replace(finding, path=self._contents.name(file))

    def _excused(self, error: Finding, file: Path, sound: list[Path], on_gpu: bool) -> Finding:
        library = self._libraries[file]
        if other := next((o for o in sound if _can_replace(self._libraries[o], library)), None):
            name = self._contents.name(other)
            message = (
                f"{error.message}. It is one of several alternatives, and {name} has no such fault"
            )
            return Finding(error.code, "note" if on_gpu else "warning", message)
        if on_gpu and library.is_for_some_chips:
            reason = "It is written for those chips alone, and other libraries run"
        elif self._loaded and file not in self._loaded:
            reason = "The package loads without it"
        else:
            return error
        return replace(error, severity="warning", message=f"{error.message}. {reason}")

    @cached_property
    def _loaded(self) -> set[Path]:
        """The libraries that the package's Python is seen to load, and those that they need."""
        by_name = {n: f for f, r in self._libraries.items() for n in (f.name, r.linkage.soname)}
        loaded = [file for file in self._libraries if self._imports.loads(file)]
        for file in loaded:
            needed = (by_name.get(name) for name in self._libraries[file].needed)
            loaded += [other for other in needed if other and other not in loaded]
        return set(loaded)


def family(library: Path) -> str:
    """What alternatives have in common, such as one for each CUDA version or GPU."""
    return re.sub(r"\d+[af]?", "0", str(library))


def _can_replace(other: LibraryReport, library: LibraryReport) -> bool:
    ours, theirs = library.linkage, other.linkage
    if (library.kernels and not other.kernels) or {ours.soname, theirs.soname} & {
        *ours.needed,
        *theirs.needed,
    }:
        return False
    functions = [
        {name for name in one.exports if not name.startswith("_")} for one in (ours, theirs)
    ]
    return (
        family(ours.path) == family(theirs.path)
        or 2 * len(library.kernels & other.kernels) > len(library.kernels | other.kernels)
        or (not library.kernels and 2 * len(functions[0] & functions[1]) > len(functions[0]))
    )
