"""A whole audit."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from llmkern.audit import elf
from llmkern.audit.checks import gpu_findings, link_findings
from llmkern.audit.contents import Contents, opened
from llmkern.audit.coverage import Coverage
from llmkern.audit.findings import Finding, are_fine, gravest_first, printable
from llmkern.audit.imports import dangling_imports
from llmkern.audit.library import LibraryReport, inspect_library
from llmkern.audit.manylinux import Promise
from llmkern.audit.variants import is_variant, variant_findings
from llmkern.runtime.errors import MalformedError, RequestError
from llmkern.runtime.targets import SMS

_OLDEST_SM = 20  # Less is a major version, such as 12.
# The GPUs that a report always covers: those of Volta and Turing, and all that llmkern knows.
_GPUS = 70, 75, *(sm.number for sm in SMS.values() if not sm.tegra)


@dataclass(frozen=True)
class AuditedLibrary:
    path: str
    report: LibraryReport
    runs_on: dict[int, str]  # Coverage's verdict for each SM; empty if it has no kernels.

    def to_json(self) -> dict[str, object]:
        return {
            "path": self.path,
            "sass": [str(target) for target in self.report.sass],
            "ptx": [str(target) for target in self.report.ptx],
            "glibc": self.report.glibc or None,
            "size": self.report.size,
            "gpu_code_size": self.report.gpu_code_size,
            "runs_on": {f"sm{sm}": verdict for sm, verdict in self.runs_on.items()},
            "needed": list(self.report.needed),
        }


@dataclass(frozen=True)
class Audit:
    libraries: list[AuditedLibrary]
    findings: list[Finding]
    size: int  # Of all its files, unpacked.

    @property
    def ok(self) -> bool:
        return are_fine(self.findings)

    def to_json(self) -> dict[str, object]:
        return {
            "ok": self.ok,
            "size": self.size,
            "libraries": [library.to_json() for library in self.libraries],
            "findings": [asdict(finding) for finding in self.findings],
        }


def audit(what: str | Path, sms: Sequence[int] = ()) -> Audit:
    """Audit a wheel, a library, a folder or an installed package, for use on the GPUs `sms`."""
    if impossible := [sm for sm in sms if sm < _OLDEST_SM]:
        raise RequestError(
            f"There is no GPU sm{impossible[0]}.", fix="Write it like sm120 or 12.0."
        )
    with opened(what) as contents:
        reports, findings = _inspect(contents, alone=contents.files == [Path(what)])
        findings += _library_findings(contents, reports, sms)
        findings += variant_findings(contents, reports, sms)
        findings += dangling_imports(contents)
        libraries = [
            AuditedLibrary(contents.name(file), report, _runs_on(file, report, sms))
            for file, report in reports.items()
        ]
        size = sum(file.stat().st_size for file in contents.files)
    return Audit(libraries, gravest_first(findings), size)


def _inspect(contents: Contents, *, alone: bool) -> tuple[dict[Path, LibraryReport], list[Finding]]:
    """One damaged library is a finding, unless it is all that there is to audit."""
    reports, findings = {}, []
    for file in filter(elf.is_library, contents.files):
        try:
            reports[file] = inspect_library(file)
        except MalformedError as error:
            problem, fix = f"cannot be read: {error.message}", "Get an intact copy."
            if alone:
                raise MalformedError(printable(f"{file} {problem}. {fix}")) from error
            findings.append(Finding(error.code, "error", problem, fix, contents.name(file)))
    if alone and not reports:
        raise MalformedError(f"{contents.files[0]} is not a shared library or a program.")
    return reports, findings


def _library_findings(
    contents: Contents, reports: dict[Path, LibraryReport], sms: Sequence[int]
) -> Iterator[Finding]:
    for file, report in reports.items():
        findings = [] if is_variant(file) else [f for sm in sms for f in gpu_findings(report, sm)]
        findings += link_findings(report.linkage, Promise.widest(contents.platforms))
        yield from (replace(finding, path=contents.name(file)) for finding in findings)
    if sms and not any(unit.kernels for report in reports.values() for unit in report.units):
        yield Finding("no-kernels", "note", "There is no CUDA kernel in it, for any GPU.")


def _runs_on(file: Path, report: LibraryReport, sms: Sequence[int]) -> dict[int, str]:
    units = [unit for unit in report.units if unit.kernels]
    if is_variant(file):
        units = [replace(unit, ptx=frozenset()) for unit in units]
    return {sm: Coverage.of(units, sm).verdict for sm in sorted({*_GPUS, *sms}) if units}
