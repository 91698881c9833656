"""Linking a variant's objects a second time, against the simulator's stand-in for cudart."""

import hashlib
import json
import re
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from llmkern.audit import fatbin
from llmkern.audit.library import gpu_code
from llmkern.build import cmake, headers, nvcc_flags, tracking, workspace
from llmkern.build.watch import until_steady
from llmkern.project.project import COMMON_FOLDER, Project
from llmkern.runtime import inputs
from llmkern.runtime.manifest import Variant
from llmkern.toolchain import cache, display, jobs, tools
from llmkern.toolchain.process import ToolFailure, open_log

MESSAGES_FILE = "messages.txt"
_MISSING_CALL = re.compile(r"undefined reference to \W(cuda[A-Z]\w*)")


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
    )
    try:
        compiled = until_steady(partial(compile_family, stand_in=stand_in))
    except ToolFailure as failure:
        # The library may never make the calls that the stand-in lacks. If it does, they are named.
        if not (missing := sorted(set(_MISSING_CALL.findall(failure.output)))):
            raise
        longer = entry / stand_in.name
        stubs = "".join(f"MISSING({name})\n" for name in missing)
        longer.write_text(stand_in.read_text(encoding="utf-8") + stubs, encoding="utf-8")
        compiled = until_steady(partial(compile_family, stand_in=longer))
    inputs.write(entry / f"{variant.name}.so", compiled.inputs)
    (entry / MESSAGES_FILE).write_text(compiled.messages, encoding="utf-8")


def ptx_with_lines(
    project: Project, variant: Variant, kernel: str, library: Path, symbol: str
) -> str:
    """The PTX of the unit that defines `symbol`, compiled once more with line information.

    `library` has none, because its objects are the very ones that ship.
    """
    units, head = fatbin.containers(gpu_code(library)), f".entry {symbol}(".encode()
    number = next(  # They are linked in the order of the compile commands.
        number
        for number, unit in enumerate(units)
        if any(entry.kind == "ptx" and head in entry.payload() for entry in unit)
    )
    entry = library.with_name(f"lines-{number}")
    cache.fill(entry, partial(_compile_with_lines, project, variant, kernel, number, entry))
    return (entry / "unit.ptx").read_text(encoding="utf-8")


def _compile_with_lines(
    project: Project, variant: Variant, kernel: str, number: int, entry: Path
) -> None:
    display.say(f"Finding the source lines of {kernel}")
    toolchain, builds = project.toolchain(variant.cuda), cache.folder("builds")
    with tempfile.TemporaryDirectory(prefix="llmkern-", dir=builds) as temporary, open_log() as log:
        folder, env = Path(temporary), toolchain.environment()
        workspace.lay_out(folder, project, [replace(variant, kernels=(kernel,))], toolchain, None)
        configure = cmake.configure_command(project, toolchain, folder)
        log.run("Configuring", configure, cwd=folder, env=env)
        steps = json.loads((folder / "compile_commands.json").read_bytes())
        command = [step["command"] for step in steps if step["file"].endswith(".cu")][number]
        command = re.sub(r"code=\[sm_\w+,(\w+)\]", r"code=\1", command.rpartition(" -o ")[0])
        command = " -ptx -lineinfo -o unit.ptx ".join(command.rsplit(" -c ", 1))
        log.run("Compiling", ["/bin/sh", "-c", command], cwd=folder, env=env)

        def from_root(match: re.Match[str]) -> str:
            path, root = (folder / match[2]).resolve(), project.root.resolve()
            return f'{match[1]}"{path.relative_to(root) if path.is_relative_to(root) else path}"'

        ptx = (folder / "unit.ptx").read_text(encoding="utf-8", errors="replace")
        ptx = re.sub(r'(\.file\s+\d+\s+)"([^"]*)"', from_root, ptx)
        (entry / "unit.ptx").write_text(ptx, encoding="utf-8")


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
