"""Locks: each toolchain's packages by file name and sha256. They name no host, so mirrors work."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmkern.runtime.errors import ToolchainError
from llmkern.runtime.machine import host_cpu
from llmkern.runtime.targets import CudaVersion
from llmkern.toolchain import resources
from llmkern.toolchain.toml_file import read_toml

PLATFORM = "linux-" + host_cpu().replace("x86_64", "64")  # As conda names it.


@dataclass(frozen=True)
class Packages:
    specs: list[str]
    packages: dict[str, Any]  # Each file's sha256 and size, by its path in the channel.

    @classmethod
    def read(cls, file: Path) -> "Packages":
        table = read_toml(file)
        return cls(table.get("specs", []), table.get("packages", {}))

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


@dataclass(frozen=True)
class Lock(Packages):
    cuda: CudaVersion


def specs(cuda: CudaVersion, gcc: int, cutlass: str | None = None) -> list[str]:
    """What to ask conda for."""
    parts = "nvcc-impl", "cudart-static", "cudart-dev", "cccl", "cuobjdump", "nvdisasm"
    return [
        f"cuda-version={cuda}",
        *(f"cuda-{part}" for part in parts),
        f"gxx_impl_{PLATFORM}={gcc}",
        f"sysroot_{PLATFORM}=2.28",
        *("ccache", "cmake", "ninja"),
        *([f"cutlass={cutlass}"] if cutlass else []),
    ]


def path(root: Path, cuda: CudaVersion) -> Path:
    return root / "locks" / f"cuda-{cuda}-{PLATFORM}.toml"


def find(cuda: CudaVersion, needed: Sequence[str] = (), root: Path | None = None) -> Lock:
    """The lock under `root`, or else the toolkit's own. It must hold the specs `needed`."""
    chosen = path(root if root and path(root, cuda).exists() else resources.root(), cuda)
    refresh = f"Run `llmkern lock --cuda {cuda}` in the project's folder."
    if not chosen.exists():
        raise ToolchainError(f"CUDA {cuda} has no lock for {PLATFORM}.", fix=refresh)
    read = Packages.read(chosen)
    lock = Lock(read.specs, read.packages, cuda)
    if missing := [spec for spec in needed if spec not in lock.specs]:
        raise ToolchainError(
            f"The build needs {', '.join(missing)}, which {chosen} does not hold.", fix=refresh
        )
    return lock
