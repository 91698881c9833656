"""The compilers and tools of one build, and their installation from a lock."""

import platform
from dataclasses import dataclass
from pathlib import Path

from llmkern.project.matrix import Toolkit
from llmkern.project.project import Project
from llmkern.runtime.targets import CudaVersion
from llmkern.toolchain import cache, locks
from llmkern.toolchain.provision import conda


@dataclass(frozen=True)
class Toolchain:
    cuda: CudaVersion
    nvcc: Path
    cxx: Path
    cmake: Path
    ninja: Path
    ccache: Path | None
    cutlass: Path | None  # The folder that holds cutlass/ and cute/.
    lock_digest: str | None = None  # Identifies the tools on any machine. The system's have none.

    @property
    def cc(self) -> Path:
        return self.cxx.with_name(self.cxx.name.replace("g++", "gcc").replace("c++", "cc"))


def _prefix(toolkit: Toolkit, lock: locks.Lock) -> Path:
    return cache.use("toolchains", f"cuda-{toolkit.version}-{lock.digest}")


def is_installed(project: Project, toolkit: Toolkit) -> bool:
    return cache.is_complete(_prefix(toolkit, locks.find(project, toolkit)))


def locked(project: Project, toolkit: Toolkit) -> Toolchain:
    """The row's locked toolchain, downloaded into the cache if it is not there yet."""
    lock = locks.find(project, toolkit)
    prefix = _prefix(toolkit, lock)

    def install() -> None:
        with conda() as installer:
            installer.install(f"Downloading CUDA {toolkit.version}", lock.packages, prefix)
        # conda's specs add the prefix to each link unquoted, which fails if it has a space.
        for specs in prefix.glob("lib/gcc/*/*/specs"):
            specs.unlink()

    cache.fill(prefix, install)
    tools = prefix / "bin"
    return Toolchain(
        toolkit.version,
        nvcc=tools / "nvcc",
        cxx=tools / f"{platform.machine()}-conda-linux-gnu-g++",
        cmake=tools / "cmake",
        ninja=tools / "ninja",
        ccache=tools / "ccache",
        cutlass=prefix / "include",
        lock_digest=lock.digest,
    )
