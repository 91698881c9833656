"""A finding of `audit` or `doctor`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from llmkern.runtime.errors import LlmkernError

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = "error", "warning", "note"


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    message: str
    fix: str = ""
    path: str = ""

    @classmethod
    def of(cls, error: LlmkernError, severity: Severity = "error") -> Finding:
        return cls(error.code, severity, error.message, error.fix)


def gravest_first(findings: Iterable[Finding]) -> list[Finding]:
    """Each finding once. Those of one severity keep their order."""
    return sorted(dict.fromkeys(findings), key=lambda finding: SEVERITIES.index(finding.severity))


def are_fine(findings: Iterable[Finding]) -> bool:
    return all(finding.severity != "error" for finding in findings)


def some(names: Sequence[str], shown: int = 3) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return (
        ", ".join(name if len(name) <= 80 else f"{name[:77]}..." for name in names[:shown]) + more
    )


def printable(text: str) -> str:
    """One line of someone else's text, with escapes spelt out so that no terminal obeys them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
