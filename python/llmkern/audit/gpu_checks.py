"""What can be wrong with a library on one GPU. Each message follows the library's path."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from llmkern.audit.coverage import Coverage
from llmkern.audit.drivers import driver_for_ptx
from llmkern.audit.findings import Finding, some
from llmkern.audit.library import LibraryReport
from llmkern.audit.linkage import readable

_HARMLESS = "That is harmless if the package calls those only on other GPUs."


def gpu_findings(library: LibraryReport, sm: int) -> Iterator[Finding]:
    coverage = Coverage.of(library.units, sm)
    fix = f"Use a build for sm{sm}."
    if coverage.verdict == "no" and not coverage.traps:
        used = replace(library, units=tuple(unit for unit in library.units if unit.kernels))
        held = ", ".join([*map(str, used.sass), *(f"{target} as PTX" for target in used.ptx)])
        yield Finding(
            "no-gpu-code", "error", f"has no code that runs on sm{sm}: it has {held}", fix
        )
    elif coverage.missing:
        message = f"has no code for sm{sm} in {_share(coverage.missing, coverage)}"
        yield Finding("partial-gpu-code", "warning", message, _HARMLESS)
    if coverage.traps:
        message = f"has only a trap for sm{sm} in {_share(coverage.traps, coverage)}"
        if coverage.verdict == "no":
            yield Finding("trap-kernel", "error", message, f"Use a build that implements sm{sm}.")
        else:
            yield Finding("trap-kernel", "warning", message, _HARMLESS)
    if coverage.from_ptx and coverage.ptx_cuda:
        yield Finding(
            "ptx-only",
            "warning",
            f"has only PTX for sm{sm} in {len(coverage.from_ptx)} of {coverage.total} kernels, "
            f"which takes {driver_for_ptx(coverage.ptx_cuda)} to compile",
            f"{fix} Or see that the driver is that new: an older one refuses this PTX.",
        )


def _share(kernels: frozenset[str], coverage: Coverage) -> str:
    return f"{len(kernels)} of {coverage.total} kernels: {_names(kernels)}"


def _names(kernels: Iterable[str]) -> str:
    return some(sorted({readable(name) for name in kernels}))
