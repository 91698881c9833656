"""Refusing a wheel that would not load or would not run."""

from collections.abc import Sequence
from pathlib import Path

from llmkern.audit.coverage import Coverage
from llmkern.audit.findings import some
from llmkern.audit.library import inspect_library
from llmkern.audit.linkage import readable
from llmkern.audit.linker import missing_from_torch
from llmkern.build.extension.planning import Build
from llmkern.build.extension.recipe import Recipe, on_torch
from llmkern.build.extension.torches import Torch
from llmkern.runtime.errors import BuildError, RequestError


def has_gpu_code(libraries: Sequence[Path], build: Build, project: Recipe) -> None:
    units = [unit for file in libraries for unit in inspect_library(file).units if unit.kernels]
    if not units:
        switches = ", ".join(project.cuda_switches)
        raise BuildError(
            f"{project} left its CUDA out: its wheel has no GPU code, and was not written.",
            fix=f"Its build files know {switches}. "
            * bool(switches)
            + "Its instructions should name a setting that turns CUDA on. Pass that with "
            "`--env NAME=VALUE`, or for CMake with `--env CMAKE_ARGS=-DNAME=ON`.",
            code="no-gpu-code",
        )
    for target in build.targets:
        if not Coverage.of(units, target.sm).native:
            held = ", ".join(map(str, sorted({own for unit in units for own in unit.sass})))
            raise BuildError(
                f"{project} has no code for sm{target.sm}, so its wheel was not written. "
                f"It is written for {held}.",
                fix="Give an --arch that it supports, or try another release of it.",
                code="no-gpu-code",
            )


def has_torchs_symbols(libraries: Sequence[Path], torch: Torch, project: str) -> None:
    for library, missing in missing_from_torch(libraries, torch.folder).items():
        raise BuildError(
            f"{library.name} needs {some(sorted({*map(readable, missing)}))}, which {torch} lacks. "
            "It would not load, so its wheel was not written.",
            fix=f"Build a release of {project} that supports this torch, or give another --torch.",
            code="torch-abi",
        )


def accepts(stated: Sequence[str], torch: Torch) -> None:
    """Raise if the project's requirements rule out `torch`."""
    for needed in on_torch(stated):
        if not needed.specifier.contains(torch.version, prereleases=True):
            raise RequestError(
                f"The project requires {needed}, and this is torch {torch.version.public}.",
                fix="Give a --torch that it accepts.",
            )
