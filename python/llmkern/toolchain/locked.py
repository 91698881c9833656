"""A locked toolchain: `locked.install(locks.find(cuda))` gives one, with or without a project."""

from pathlib import Path

from llmkern.runtime.machine import host_cpu
from llmkern.toolchain import cache
from llmkern.toolchain.conda import conda
from llmkern.toolchain.locks import Lock
from llmkern.toolchain.tools import Toolchain


def is_installed(lock: Lock) -> bool:
    return cache.is_complete(_prefix(lock))


def install(lock: Lock) -> Toolchain:
    """The lock's toolchain, downloaded into the cache if it is not there yet."""
    prefix = _prefix(lock)

    def download() -> None:
        with conda() as installer:
            installer.install(f"Downloading CUDA {lock.cuda}", lock.packages, prefix)
        # conda's specs add the prefix to each link unquoted, which fails if it has a space.
        for specs in prefix.glob("lib/gcc/*/*/specs"):
            specs.unlink()

    cache.fill(prefix, download)
    tools = prefix / "bin"
    return Toolchain(
        lock.cuda,
        nvcc=tools / "nvcc",
        cxx=tools / f"{host_cpu()}-conda-linux-gnu-g++",
        cmake=tools / "cmake",
        ninja=tools / "ninja",
        ccache=tools / "ccache",
        cutlass=prefix / "include",
        lock_digest=lock.digest,
    )


def _prefix(lock: Lock) -> Path:
    return cache.use("toolchains", f"cuda-{lock.cuda}-{lock.digest}")
