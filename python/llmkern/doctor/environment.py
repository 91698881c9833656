"""What importing things in this Python environment leads to."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmkern.audit.findings import Finding, Severity
from llmkern.audit.linkage import TORCH_SYMBOL, readable
from llmkern.runtime import child, libcuda
from llmkern.runtime.installed import distribution_of, has_variants, hidden_copy, shadowing
from llmkern.runtime.machine import Machine, Torch
from llmkern.runtime.targets import CudaVersion

WORKER = str(Path(__file__).with_name("worker.py"))


@dataclass(frozen=True)
class OptionalPackage:
    """A package that engines use if they find it, so that a broken one stops them."""

    name: str
    module: str  # One that only the real package has, and that loads what it needs.
    needs_extension: bool = False  # Whether it is of no use without a `_C*.so`.


def ask(*question: str, timeout: float) -> dict[str, Any]:
    """The worker's answers as one. Its "error" says what was raised, or how the process ended."""
    reply = child.ask(WORKER, *question, timeout=timeout)
    answers = {key: value for answer in reply.answers for key, value in answer.items()}
    return answers | ({"error": f"Python {reply.failure}"} if reply.failure else {})


def torch_in(answers: dict[str, Any]) -> Torch | None:
    if "version" not in answers:
        return None
    cuda = CudaVersion.parse(answers["cuda"]) if answers["cuda"] else None
    return Torch(answers["version"], cuda, tuple(answers["archs"]))


def shadow_finding(answers: dict[str, Any]) -> Finding | None:
    for found in map(Path, answers.get("places", ())):
        if hidden := hidden_copy(found):
            loses_kernels = has_variants(hidden) and not has_variants(found)
            return Finding.of(shadowing(found, hidden), "error" if loses_kernels else "warning")
    return None


def neighbour_finding(
    neighbour: OptionalPackage, answers: dict[str, Any], machine: Machine
) -> Finding | None:
    if neighbour.needs_extension and answers.get("extensions") == 0:
        answers = {**answers, "error": f"it has no compiled extension, {neighbour.name}._C"}
    if answers.get("missing") == "torch" or (
        machine.driver is None and libcuda.NAME in answers.get("error", "")
    ):
        return None  # That has a finding of its own.
    return import_finding(neighbour.name, answers, "warning", machine.torch)


def import_finding(
    name: str, answers: dict[str, Any], severity: Severity, torch: Torch | None = None
) -> Finding | None:
    places = ", ".join(answers.get("places", ()))
    error = answers.get("error", "")
    if places and answers["hollow"]:
        cause = f"{places} poses as {name}: Python finds the folder, but it has no __init__.py"
        fix = "Delete or rename that folder, or take its parent off Python's path."
    elif not error:
        return None
    else:
        cause = f"{name}{f' in {places}' * bool(places)} cannot be imported: {error}"
        fix = _import_fix(name, places)
        if (symbol := re.search(r"undefined symbol: (\w+)", error)) and TORCH_SYMBOL.match(
            symbol[1]
        ):
            installed = f"torch {torch.version}" if torch else "this torch"
            cause = (
                f"{name} in {places} was built for another torch's C++ ABI: "
                f"{installed} has no such {readable(symbol[1])} ({error})"
            )
            fix = f"Install a build of {name} for {installed}, or uninstall it."
    return Finding("broken-package", severity, f"{cause.rstrip('.')}.", fix)


def _import_fix(name: str, place: str) -> str:
    if not place:
        return f"See what `python -c 'import {name}'` does. If it is only slow, raise --timeout."
    if owner := distribution_of(Path(place)):
        distribution = owner.name.split("-")[0]
        return f"Reinstall or uninstall {distribution}, the distribution that put it there."
    return (
        "No installer put it there. If it is a checkout, build it or start Python elsewhere; "
        "otherwise remove it."
    )
