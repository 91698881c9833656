"""Linking a variant's objects a second time, against the simulator's stand-in for cudart."""

import hashlib
from dataclasses import replace
from pathlib import Path

from llmkern.build import cmake, workspace
from llmkern.project.project import Project
from llmkern.runtime import sources
from llmkern.runtime.manifest import Variant
from llmkern.toolchain import cache, display, jobs, tools

MESSAGES_FILE = "messages.txt"


def build_for_simulator(project: Project, variant: Variant, kernel: str, stand_in: Path) -> Path:
    """A library with one kernel family of `variant`. The compilers' messages lie beside it."""
    recipe = (
        stand_in,
        project.root / "CMakeLists.txt",
        *sorted(cmake.MODULE_FOLDER.iterdir()),
        *(Path(str(module.__file__)) for module in (cmake, tools, workspace)),
    )
    inputs = (
        variant.target,
        project.matrix.kernels[kernel],
        project.lock(variant.cuda).digest,
        [sources.digest(root) for root in (project.root, project.toolkit_root)],
        [path.read_bytes() for path in recipe],
    )
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    entry = cache.use("simulator", f"{project.package}-{variant.name}-{kernel}-{key}")

    def build() -> None:
        display.say(f"Building {kernel} of {variant.name} for the simulator")
        compiled = cmake.compile_variants(
            project,
            [replace(variant, kernels=(kernel,))],
            project.toolchain(variant.cuda),
            entry,
            job_count=jobs.requested(None),
            stand_in=stand_in,
        )
        (entry / MESSAGES_FILE).write_text(compiled.messages, encoding="utf-8")

    cache.fill(entry, build)
    return entry / f"{variant.name}.so"
