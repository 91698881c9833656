"""What can keep a library from loading. Each message follows the library's path."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from llmkern.audit.contents import Contents
from llmkern.audit.findings import Finding, some
from llmkern.audit.linkage import (
    CUDA_LIBRARY,
    DRIVER_LIBRARY,
    DRIVER_SYMBOL,
    TORCH_CXX_SYMBOL,
    TORCH_LIBRARY,
    Linkage,
)
from llmkern.audit.manylinux import Promise, oldest_tag
from llmkern.runtime.manifest import numbers


class LinkChecks:
    def __init__(self, contents: Contents, libraries: Sequence[Linkage]) -> None:
        self._contents, self._libraries = contents, libraries
        self._promise = Promise.widest(contents.platforms)

    def findings(self, library: Linkage) -> Iterator[Finding]:
        processors = [tag for tag in self._contents.platforms if "linux" in tag]
        if processors and not any(tag.endswith(library.processor) for tag in processors):
            message = f"is for {library.processor}, but the wheel's tag is {processors[0]}"
            yield Finding("wrong-processor", "error", message, "Build it for that processor.")
        elif self._promise:
            yield from _above_tag(library, self._promise)
            yield from self._missing_libraries(library, self._promise)
        if library.wants_executable_stack and not library.is_program:
            yield Finding(
                "executable-stack",
                "error",
                "asks for an executable stack, so glibc 2.41 and later refuse to load it",
                "Link it with -Wl,-z,noexecstack, or run `patchelf --clear-execstack` on it.",
            )
        yield from _ties(library)

    def _missing_libraries(self, library: Linkage, promise: Promise) -> Iterator[Finding]:
        foreign = [
            name
            for name in library.needed
            if not (name in self._bundled or promise.allows(name))
            and not (TORCH_LIBRARY.match(name) or DRIVER_LIBRARY.match(name))
        ]
        supplied = [name for name in foreign if self._may_be_supplied(name, library)]
        if missing := [name for name in foreign if name not in supplied]:
            yield Finding(
                "missing-library",
                "error",
                f"needs {some(missing)}, which the wheel does not hold and {promise.tag} does "
                "not promise",
                "Bundle it with `auditwheel repair`. Until then, each system must install it.",
            )
        if supplied:
            message = f"needs {some(supplied, 8)} from another package or from the system"
            yield Finding("outside-library", "note", message)

    def _may_be_supplied(self, name: str, library: Linkage) -> bool:
        """CUDA's libraries are by custom left to NVIDIA's wheels, and others to a requirement."""
        stem = re.sub(r"^lib|\.so.*|[\W_]", "", name).lower()
        required = (re.sub(r"[\W_]", "", other) for other in self._contents.requirements)
        return (
            bool(CUDA_LIBRARY.match(name))
            or (library.needs_torch and name.startswith("libgomp"))
            or any(stem in other or other in stem for other in required)
            or any(
                self._leads_to_another_package(f, library) for f in library.rpath + library.runpath
            )
        )

    def _leads_to_another_package(self, folder: str, library: Linkage) -> bool:
        """Those of torch and NVIDIA aside, whose libraries are known by name."""
        relative = re.sub(r"^\$\{?ORIGIN\}?", ".", folder)
        place = Path(os.path.normpath(library.path.parent / relative))
        if not (relative != folder and place.is_relative_to(self._contents.root)):
            return False
        top = place.relative_to(self._contents.root).parts[:1]
        return top not in ((), ("torch",), ("nvidia",), ("lib",), *self._tops)

    @cached_property
    def _tops(self) -> set[tuple[str, ...]]:
        return {file.relative_to(self._contents.root).parts[:1] for file in self._contents.files}

    @cached_property
    def _bundled(self) -> set[str]:
        return {name for other in self._libraries for name in (other.soname, other.path.name)}


def _above_tag(library: Linkage, promise: Promise) -> Iterator[Finding]:
    def fix(what: str) -> str:
        return f"Build against an older {what}, or tag the wheel {oldest_tag([library])}."

    if numbers(library.glibc) > numbers(promise.glibc):
        yield Finding(
            "glibc-above-tag",
            "error",
            f"needs glibc {library.glibc}, but the tag {promise.tag} promises to run on "
            f"{promise.glibc}",
            fix("glibc"),
        )
    if excess := promise.excess(library):
        is_cxx = any(name.startswith(("GLIBCXX", "CXXABI")) for name in excess)
        what = "libstdc++" if is_cxx else "system library"
        yield Finding(
            "libstdcxx-above-tag" if is_cxx else "library-above-tag",
            "error",
            f"needs a newer {what} than the tag {promise.tag} promises: {some(excess[::-1])}",
            fix(what),
        )


def _ties(library: Linkage) -> Iterator[Finding]:
    driver_calls = sorted(filter(DRIVER_SYMBOL.match, library.imports))
    if linked := driver_calls or list(filter(DRIVER_LIBRARY.match, library.needed)):
        yield Finding(
            "driver-symbol",
            "warning",
            f"links the driver directly ({some(linked)}), so it cannot load "
            "without a driver, or with one that is older than any function that it calls",
            "Fetch driver functions at run time, with cudaGetDriverEntryPoint.",
        )
    if absolute := [folder for folder in library.rpath + library.runpath if folder.startswith("/")]:
        yield Finding(
            "absolute-rpath",
            "warning",
            f"looks for libraries in folders of the machine that built it: {some(absolute)}",
            "Make the RPATH relative to $ORIGIN, or remove it.",
        )
    if torch_calls := sum(bool(TORCH_CXX_SYMBOL.match(name)) for name in library.imports):
        yield Finding(
            "torch-abi",
            "note",
            f"uses {torch_calls} of torch's C++ symbols, which change between its releases",
            "Install the torch that it was built for.",
        )
