"""Linking a variant's objects a second time, against the simulator's stand-in for cudart."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path

from llmkern.build import cmake, headers, nvcc_flags, tracking, workspace
from llmkern.build.watch import until_steady
from llmkern.project.project import COMMON_FOLDER, Project
from llmkern.runtime import inputs
from llmkern.runtime.manifest import Variant
from llmkern.toolchain import cache, display, jobs, tools

MESSAGES_FILE = "messages.txt"


def build_for_simulator(project: Project, variant: Variant, kernel: str, stand_in: Path) -> Path:
    """A library with one kernel family of `variant`. The compilers' messages lie beside it.

    Which files a build reads is known only afterwards. So an entry records them, and one that no
    longer fits leads on to another, whose key holds what those files are now.
    """
    key = _digest(_recipe(project, variant, kernel, stand_in))
    while True:
        entry = cache.use("simulator", f"{project.package}-{variant.name}-{kernel}-{key}")
        cache.fill(entry, partial(_build, project, variant, kernel, stand_in, entry))
        library = entry / f"{variant.name}.so"
        recorded = inputs.read(library) or {}
        if recorded and not inputs.changed(project.root, recorded):
            return library
        key = _digest((key, inputs.states(project.root, recorded)))


def _recipe(project: Project, variant: Variant, kernel: str, stand_in: Path) -> object:
    modules = cmake, headers, nvcc_flags, tools, tracking, workspace
    code = (
        stand_in,
        *sorted(cmake.MODULE_FOLDER.iterdir()),
        *(Path(str(module.__file__)) for module in modules),
    )
    return (
        variant.target,
        project.matrix.kernels[kernel],
        project.lock(variant.cuda).digest,
        project.holds_toolkit or _toolkit_states(project),
        [path.read_bytes() for path in code],
    )


def _toolkit_states(project: Project) -> inputs.States:
    common = project.toolkit_root / COMMON_FOLDER
    files = (str(file.relative_to(common)) for file in inputs.files_under(common))
    return inputs.states(common, files)


def _build(project: Project, variant: Variant, kernel: str, stand_in: Path, entry: Path) -> None:
    display.say(f"Building {kernel} of {variant.name} for the simulator")
    compile_family = partial(
        cmake.compile_variants,
        project,
        [replace(variant, kernels=(kernel,))],
        project.toolchain(variant.cuda),
        entry,
        job_count=jobs.requested(None),
        stand_in=stand_in,
    )
    compiled = until_steady(compile_family)
    inputs.write(entry / f"{variant.name}.so", compiled.inputs)
    (entry / MESSAGES_FILE).write_text(compiled.messages, encoding="utf-8")


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
