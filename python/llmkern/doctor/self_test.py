"""Running a package's own checks of its kernels on a GPU, in a process of their own."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmkern.audit.findings import Finding
from llmkern.doctor.imports import WORKER
from llmkern.runtime import child


@dataclass(frozen=True)
class Outcome:
    passed: list[str]
    failed: dict[str, Finding]  # By kernel.


def run(package: str, device: str, kernels: Sequence[str], timeout: float) -> Outcome:
    """Check each of `kernels` that the package has a check for."""
    outcome = Outcome([], {})
    remaining = list(kernels)
    while remaining:
        reply = child.ask(WORKER, "run_checks", package, device, *remaining, timeout=timeout)
        outcome.passed.extend(answer["passed"] for answer in reply.answers if "passed" in answer)
        errors = [answer["error"] for answer in reply.answers if "error" in answer]
        if not (errors or reply.failure):
            break
        error = errors[0] if errors else f"The process {reply.failure}."
        started = [answer for answer in reply.answers if "started" in answer]
        if not started:
            message = f"The self-test of {package} did not start on {device}. {error}"
            finding = Finding("self-test-failed", "error", message, _REPORT_IT)
            outcome.failed.update(dict.fromkeys(remaining, finding))
            break
        kernel, alternative = started[-1]["started"], started[-1]["alternative"]
        message = f"{package}'s {kernel} failed its self-test on {device}. {error}"
        fix = f"{_REPORT_IT} Until then, {alternative or 'do not use it on this GPU'}."
        outcome.failed[kernel] = Finding("self-test-failed", "error", message, fix)
        remaining = remaining[remaining.index(kernel) + 1 :]
    return outcome


_REPORT_IT = "Unless the GPU was just busy or full, report this with `llmkern doctor --json`."
