"""An image: what goes into it, checked in full before anything is built."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from llmkern.build.order import Order
from llmkern.project import plan
from llmkern.project.project import Project
from llmkern.project.request import Request
from llmkern.runtime.errors import RequestError
from llmkern.runtime.targets import CudaVersion, Target
from llmkern.ship.image_sources import Sources
from llmkern.ship.wheelfile import WheelFile
from llmkern.toolchain import locks


@dataclass(frozen=True)
class Image:
    project: Project
    target: str  # A stage of the Dockerfile: builder, runtime or serve.
    cuda: CudaVersion
    label: str
    kernels: Order | WheelFile  # Still to be compiled, or given.
    sources: Sources
    archs: Sequence[Target] = ()  # What a builder builds by default. Empty means the whole row.

    @classmethod
    def plan(
        cls, project: Project, target: str, request: Request, sources: Sources, wheel: Path | None
    ) -> Image:
        if target == "serve" and project.package != "llmkern":
            raise RequestError(
                f"The serve image runs llmkern's kernels, and this project is {project.package}.",
                fix="Choose `--target runtime`, or run the command outside the project.",
            )
        if len(request.cudas) > 1:
            raise RequestError(
                "An image is for one CUDA version.", fix="Run the command once for each."
            )
        if wheel:
            image = cls._around(WheelFile.read(wheel), project, target, request, sources)
        else:
            order = Order.place(project, request)
            (row,) = order.rows
            archs = [v.target for v in row.variants if row.label != row.cuda.tag]
            image = cls(project, target, row.cuda, row.label, order, sources, archs)
        sources.check_for(target)
        if target == "runtime" and not sources.torch:
            return replace(image, sources=replace(sources, torch=_row_torch(project, image.cuda)))
        return image

    @classmethod
    def _around(
        cls, wheel: WheelFile, project: Project, target: str, request: Request, sources: Sources
    ) -> Image:
        if target == "builder":
            raise RequestError("A builder image holds no kernels.", fix="Leave --wheel out.")
        if wheel.name != canonicalize_name(project.package):
            raise RequestError(
                f"{wheel.path.name} is not a wheel of {project.package}.",
                fix=f"Run the command in the folder of {wheel.name}.",
            )
        if not (cuda := wheel.oldest_cuda):
            raise RequestError(
                f"{wheel.path.name} holds no kernels.", fix="Give one from `llmkern build`."
            )
        if request.targets or request.cudas not in ((), (cuda,)):
            raise RequestError(
                f"{wheel.path.name} is already built for {wheel.label}.",
                fix="Leave out --cuda and --arch, or leave out --wheel.",
            )
        return cls(project, target, cuda, wheel.label, wheel, sources)

    @property
    def repository(self) -> str:
        return canonicalize_name(self.project.package).strip("-")

    @property
    def tag(self) -> str:
        return f"{self.label}-{self.target}"

    @property
    def lock_file(self) -> Path:
        return locks.path(self.project.root, plan.toolkit(self.project.matrix, self.cuda))


def _row_torch(project: Project, cuda: CudaVersion) -> str:
    """The torch that the project's row names, or else llmkern's row."""
    for matrix in (project.matrix, Project.of_package("llmkern").matrix):
        if (row := matrix.toolkits.get(cuda)) and row.torch:
            return row.torch
    raise RequestError(
        f"The matrix names no torch for CUDA {cuda}.",
        fix='Add one to that row, like torch = "2.10.0", or give `--torch VERSION`.',
    )
