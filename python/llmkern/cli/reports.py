"""Showing a diagnosis or an audit. All text in them may be someone else's, and stays plain."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.filesize import decimal

from llmkern.audit.drivers import driver_for_ptx
from llmkern.audit.findings import SEVERITIES, Finding, printable
from llmkern.runtime.machine import UNKNOWN_CUDA, Machine

if TYPE_CHECKING:
    from llmkern.audit.report import Audit, AuditedLibrary
    from llmkern.doctor.diagnosis import Diagnosis, GpuReport

_STYLES = dict(zip(SEVERITIES, ("bold red", "bold yellow", "bold"), strict=True))
_VERDICTS = {"yes": "runs on", "from-ptx": "through PTX", "partly": "partly on", "no": "not on"}

_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def line(text: str = "", style: str | None = None) -> None:
    for part in text.split("\n"):
        encodable = printable(part).encode(_console.encoding, "backslashreplace")
        _console.print(encodable.decode(_console.encoding), style=style)


def show_diagnosis(diagnosis: Diagnosis) -> None:
    machine, package = diagnosis.machine, diagnosis.judged.package
    variants = ", ".join(variant.name for variant in package.variants) or "no variants"
    rows = [*_machine_rows(machine), (package.name, f"{diagnosis.judged.description}: {variants}")]
    if advice := diagnosis.recommendation:
        rows.append(("Best wheel", f"{advice['wheel']}, from: {advice['command']}"))
    table(rows)

    # GPUs that fare alike share a paragraph and a column.
    groups = {_devices_like(report, diagnosis.gpus): report for report in diagnosis.gpus}
    for devices, report in groups.items():
        line()
        line(f"{devices}  {report.gpu.name}, sm{report.gpu.sm}", "bold")
        chosen = [(report.variant.name, "chosen")] if report.variant else []
        table([*chosen, *report.rejected.items()], indent="  ")
    if any(report.kernels for report in groups.values()):
        kernels = {
            k: None for report in groups.values() for k in (*report.kernels, *report.unavailable)
        }
        line()
        cells = ([kernel, *(_cell(r, kernel) for r in groups.values())] for kernel in kernels)
        table([["Kernel", *groups], *cells])
        reasons = [
            f"{devices}: {kernel} {why}"
            for devices, report in groups.items()
            for kernel, why in report.unavailable.items()
            if report.variant
        ]
        if reasons:
            line("\n".join(["", *reasons]))
    show_findings(diagnosis.findings)


def show_audit(audit: Audit) -> None:
    count = len(audit.libraries)
    line(f"{count} librar{'y' if count == 1 else 'ies'}, {decimal(audit.size)} unpacked in all")
    for library in audit.libraries:
        line()
        line(printable(library.path), "bold")
        table(_library_rows(library), indent="  ")
    show_findings(audit.findings)


def _machine_rows(machine: Machine) -> list[tuple[str, str]]:
    traits = [f"glibc {machine.glibc}"] * bool(machine.glibc)
    traits += ["in a container"] * machine.container + ["under WSL"] * machine.wsl
    driver, torch = "none", "none"
    if found := machine.driver:
        driver = found.library if found.cuda == UNKNOWN_CUDA else f"{found}, {found.library}"
    if machine.torch:
        cuda = f"CUDA {machine.torch.cuda}" if machine.torch.cuda else "no CUDA"
        torch = f"{machine.torch.version} ({cuda})"
    return [
        ("Machine", ", ".join([machine.platform, *traits])),
        ("Driver", driver),
        ("torch", torch),
    ]


def _devices_like(report: GpuReport, reports: Sequence[GpuReport]) -> str:
    return "cuda:" + ",".join(str(n) for n, other in enumerate(reports) if other == report)


def _cell(report: GpuReport, kernel: str) -> str:
    if kernel in report.self_test:
        return "tested" if report.self_test[kernel] else "FAILED"
    return "yes" if kernel in report.kernels else "no"


def _library_rows(library: AuditedLibrary) -> list[tuple[str, str]]:
    report = library.report
    rows = {
        "size": f"{decimal(report.size)}, of which GPU code {decimal(report.gpu_code_size)}",
        "processor": report.linkage.processor,
        "needs glibc": report.glibc,
        "machine code": " ".join(map(str, report.sass)),
        "PTX": " ".join(map(str, report.ptx)),
        "PTX needs": driver_for_ptx(report.ptx_cuda) if report.ptx_cuda else "",
    }
    for verdict, label in _VERDICTS.items():
        rows[label] = " ".join(f"sm{sm}" for sm, v in library.runs_on.items() if v == verdict)
    return [row for row in rows.items() if row[1]]


def show_findings(findings: Sequence[Finding]) -> None:
    for finding in findings:
        line()
        line(f"{finding.severity}: {finding.code}", _STYLES[finding.severity])
        if finding.path:
            line(f"  {printable(f'{finding.path} {finding.message}')}.")
        else:
            line("  " + finding.message.replace("\n", "\n  "))
        if finding.fix:
            line(f"  Fix: {finding.fix}")
    counts = {kind: sum(finding.severity == kind for finding in findings) for kind in SEVERITIES}
    tally = ", ".join(f"{n} {kind}{'s' * (n > 1)}" for kind, n in counts.items() if n)
    line(f"\n{tally or 'No problem found'}.", "bold")


def table(rows: Iterable[Sequence[str]], indent: str = "") -> None:
    # Lines are never wrapped or cut, so that paths and commands can be copied.
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        line(indent + "  ".join(map(str.ljust, row, widths)).rstrip())
