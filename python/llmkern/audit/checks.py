"""What can be wrong with a library. Each message follows the library's path."""

from collections.abc import Iterator
from dataclasses import replace

from llmkern.audit.coverage import Coverage
from llmkern.audit.findings import Finding, some
from llmkern.audit.library import LibraryReport
from llmkern.audit.linkage import DRIVER_SYMBOL, TORCH_CXX_SYMBOL, Linkage, readable
from llmkern.audit.manylinux import Promise, oldest_tag
from llmkern.runtime import libcuda
from llmkern.runtime.manifest import numbers


def gpu_findings(library: LibraryReport, sm: int) -> Iterator[Finding]:
    coverage = Coverage.of(library.units, sm)
    fix = f"Use a build for sm{sm}."
    if coverage.verdict == "no":
        used = replace(library, units=tuple(unit for unit in library.units if unit.kernels))
        held = ", ".join([*map(str, used.sass), *(f"{target} as PTX" for target in used.ptx)])
        yield Finding(
            "no-gpu-code", "error", f"has no code that runs on sm{sm}: it has {held}", fix
        )
    elif coverage.missing:
        names = some(sorted({readable(name) for name in coverage.missing}))
        message = f"has no code for sm{sm} in {len(coverage.missing)} of {coverage.total} kernels"
        advice = "That is harmless if the package calls those only on other GPUs."
        yield Finding("partial-gpu-code", "warning", f"{message}: {names}", advice)
    if coverage.from_ptx:
        yield Finding(
            "ptx-only",
            "warning",
            f"has only PTX for sm{sm} in {len(coverage.from_ptx)} of {coverage.total} kernels, "
            "which the driver must compile first",
            f"{fix} A driver that is older than the library's toolkit refuses its PTX.",
        )


def link_findings(library: Linkage, promise: Promise | None) -> Iterator[Finding]:
    if promise and numbers(library.glibc) > numbers(promise.glibc):
        yield Finding(
            "glibc-above-tag",
            "error",
            f"needs glibc {library.glibc}, but the tag {promise.tag} promises to run on "
            f"{promise.glibc}",
            f"Build against an older glibc, or tag the wheel {oldest_tag([library])}.",
        )
    driver_calls = sorted(filter(DRIVER_SYMBOL.match, library.imports))
    if driver_calls or libcuda.NAME in library.needed:
        yield Finding(
            "driver-symbol",
            "warning",
            f"links the driver directly ({some(driver_calls) or libcuda.NAME}), so it cannot load "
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
