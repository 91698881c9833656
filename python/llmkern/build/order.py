"""An order: what the user asked to have built, checked in full before anything is downloaded."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llmkern.project import listing, plan
from llmkern.project.plan import Row
from llmkern.project.project import Project
from llmkern.project.request import Request
from llmkern.runtime.errors import RequestError
from llmkern.runtime.machine import probe
from llmkern.toolchain import display, jobs, locks, system, toolchain
from llmkern.toolchain.toolchain import Toolchain


@dataclass(frozen=True)
class Order:
    project: Project
    rows: Sequence[Row] = ()  # With none, the wheel holds no kernels.
    notes: Sequence[str] = ()
    system: Toolchain | None = None
    job_count: int | None = None

    @classmethod
    def place(
        cls,
        project: Project,
        request: Request,
        *,
        every_row: bool = False,
        toolchain: str = "locked",
        cutlass: Path | None = None,
        job_count: str | int | None = None,
    ) -> Order:
        if sys.platform != "linux":
            raise RequestError("Kernels are built on Linux only.", fix="Use WSL or a container.")
        if every_row and request.cudas:
            raise RequestError("--all and --cuda contradict each other.", fix="Give one of them.")
        own = _system_toolchain(toolchain, request, cutlass, every_row)
        matrix = project.matrix
        if own:
            matrix = system.with_row_for(matrix, own.cuda)
            request = replace(request, cudas=(own.cuda,))
        if not every_row:
            request = request.or_environment()
        if not (every_row or request.cudas):
            targets = request.targets or Request.parse(arch=["native"]).targets
            cuda = plan.default_cuda(matrix, targets, probe().driver)
            request = replace(request, cudas=(cuda,), targets=targets)
        order = cls(
            project, plan.plan(matrix, request), request.notes, own, jobs.requested(job_count)
        )
        order._check_tools()
        return order

    def _check_tools(self) -> None:
        if not self.system:
            for row in self.rows:
                locks.find(self.project, row.toolkit)
        elif not self.system.cutlass:
            kernels = {name for row in self.rows for v in row.variants for name in v.kernels}
            if needy := sorted(k for k in kernels if self.project.matrix.kernels[k].libraries):
                raise RequestError(
                    f"CUTLASS is needed for {', '.join(needy)}, and this build is offline.",
                    fix=f"Give a folder with CUTLASS {self.project.matrix.cutlass}: "
                    "`--cutlass DIR`, or `-C cutlass=DIR` under pip.",
                )

    def toolchain_for(self, row: Row) -> Toolchain:
        return self.system or toolchain.locked(self.project, row.toolkit)

    def needs_download(self) -> bool:
        installed = (toolchain.is_installed(self.project, row.toolkit) for row in self.rows)
        return not self.system and not all(installed)

    def announce(self) -> None:
        source = "its installed sources" if self.project.is_carried else self.project.root
        display.say(f"Building {self.project.package} from {source}", style="bold")
        tools = [f"Using {self.system.nvcc} and {self.system.cxx}."] if self.system else []
        display.say("\n".join([listing.text(self.rows), *self.notes, *tools]))


def _system_toolchain(
    kind: str, request: Request, cutlass: Path | None, every_row: bool
) -> Toolchain | None:
    if kind.lower() == "locked":
        if cutlass:
            raise RequestError(
                "A locked toolchain brings its own CUTLASS.",
                fix="Add `--toolchain system`, or leave the CUTLASS folder out.",
            )
        return None
    if kind.lower() != "system":
        raise RequestError(f"There is no toolchain {kind!r}.", fix="Choose locked or system.")
    if every_row or len(request.cudas) > 1:
        raise RequestError(
            "A system toolchain builds one CUDA version at a time.", fix="Give a single --cuda."
        )
    return system.find(next(iter(request.cudas), None), cutlass)
