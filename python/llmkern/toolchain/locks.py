"""Locks: each toolchain's packages by file name and sha256. They name no host, so mirrors work."""

import hashlib
import json
import platform
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmkern.project.matrix import Toolkit
from llmkern.project.project import Project, read_toml
from llmkern.runtime.errors import RequestError, ToolchainError
from llmkern.toolchain.provision import conda

PLATFORM = "linux-" + platform.machine().replace("x86_64", "64")


@dataclass(frozen=True)
class Lock:
    specs: list[str]
    packages: dict[str, Any]  # Each file's sha256 and size, by its path in the channel.

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.packages, sort_keys=True).encode()).hexdigest()[:16]

    def write(self, target: Path) -> None:
        lines = [
            "# Written by `llmkern lock`, from conda-forge.",
            *("specs = [", *(f'  "{spec}",' for spec in self.specs), "]"),
            "\n[packages]",
            *(
                f'"{file}" = {{ sha256 = "{package["sha256"]}", size = {package["size"]} }}'
                for file, package in sorted(self.packages.items())
            ),
        ]
        target.parent.mkdir(exist_ok=True)
        partial = target.with_suffix(".partial")
        partial.write_text("\n".join(lines) + "\n")
        partial.replace(target)


def specs(project: Project, toolkit: Toolkit) -> list[str]:
    cuda = "nvcc-impl", "cudart-static", "cudart-dev", "cccl", "cuobjdump", "nvdisasm"
    return [
        f"cuda-version={toolkit.version}",
        *(f"cuda-{part}" for part in cuda),
        f"gxx_impl_{PLATFORM}={toolkit.gcc}",
        f"sysroot_{PLATFORM}=2.28",
        *("ccache", "cmake", "ninja"),
        *([f"cutlass={project.matrix.cutlass}"] if project.matrix.cutlass else []),
    ]


def path(root: Path, toolkit: Toolkit) -> Path:
    return root / "locks" / f"cuda-{toolkit.version}-{PLATFORM}.toml"


def find(project: Project, toolkit: Toolkit) -> Lock:
    """The project's own lock for that row, or else llmkern's if it has all that is needed."""
    own = path(project.root, toolkit)
    chosen = own if own.exists() else path(project.llmkern_root, toolkit)
    refresh = f"Run `llmkern lock --cuda {toolkit.version}` in the project's folder."
    if not chosen.exists():
        raise ToolchainError(f"CUDA {toolkit.version} has no lock for {PLATFORM}.", fix=refresh)
    table = read_toml(chosen)
    lock = Lock(table.get("specs", []), table.get("packages", {}))
    if missing := [spec for spec in specs(project, toolkit) if spec not in lock.specs]:
        raise ToolchainError(
            f"The matrix asks for {', '.join(missing)}, which {chosen} does not hold.", fix=refresh
        )
    return lock


def refresh(project: Project, toolkits: Iterable[Toolkit]) -> Iterator[tuple[Path, Lock]]:
    """Solve each row anew, and write its lock."""
    if project.is_carried:
        raise RequestError(
            "There is no build_matrix.toml in this folder or above it.",
            fix="Run `llmkern lock` in the project whose locks you want to refresh.",
        )
    with conda() as solver:
        for toolkit in toolkits:
            wanted = specs(project, toolkit)
            lock = Lock(wanted, solver.solve(wanted, PLATFORM))
            lock.write(target := path(project.root, toolkit))
            yield target, lock
