"""`--toolchain system`: the machine's own nvcc, gcc, CMake and ninja, checked before any use."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from llmkern.runtime.errors import RequestError, ToolchainError
from llmkern.runtime.manifest import numbers
from llmkern.runtime.targets import OLDEST_CUDA, CudaVersion, newest_gcc
from llmkern.toolchain.tools import Toolchain

_OR_LOCKED = "Or leave out `--toolchain system`, and the build brings its own."
_OLDEST_GCC = 9


def find(wanted: CudaVersion | None, cutlass: Path | None) -> Toolchain:
    nvcc, cuda = _nvcc(wanted)
    check_glibc(platform.libc_ver()[1], nvcc, cuda)
    return Toolchain(
        cuda,
        nvcc,
        cxx=_gcc(cuda),
        cmake=_required("cmake"),
        ninja=_required("ninja"),
        ccache=_which("ccache"),
        cutlass=_cutlass_headers(cutlass) if cutlass else None,
    )


def _which(program: str | Path) -> Path | None:
    # pip may have put cmake and ninja beside a Python whose environment is not activated.
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    found = shutil.which(program, path=path)
    return Path(found).absolute() if found else None


def _required(program: str) -> Path:
    if found := _which(program):
        return found
    raise ToolchainError(f"{program} is not on PATH.", fix=f"pip install {program}. {_OR_LOCKED}")


def _versions(programs: Iterable[str | Path], pattern: str) -> dict[Path, str]:
    """Those of `programs` that exist and whose `--version` matches, in the same order."""
    versions = {}
    for path in dict.fromkeys(filter(None, map(_which, programs))):
        answer = subprocess.run([path, "--version"], capture_output=True, text=True, check=False)
        if match := re.search(pattern, answer.stdout):
            versions[path] = match[1]
    return versions


def _listing(versions: dict[Path, str]) -> str:
    return ", ".join(f"{version} at {path}" for path, version in versions.items()) or "none"


def _from_environment(*names: str) -> list[str]:
    return [os.environ[name] for name in names if os.environ.get(name)]


def _nvcc(wanted: CudaVersion | None) -> tuple[Path, CudaVersion]:
    candidates = [
        *_from_environment("CUDACXX"),
        *(f"{home}/bin/nvcc" for home in _from_environment("CUDA_HOME", "CUDA_PATH")),
        *(f"{folder}/nvcc" for folder in os.get_exec_path()),
        *map(str, sorted(Path("/usr/local").glob("cuda*/bin/nvcc"))),
    ]
    found = _versions(candidates, r"release (\d+\.\d+)")
    for path, version in found.items():
        cuda = CudaVersion.parse(version)
        if cuda >= OLDEST_CUDA and wanted in (None, cuda):
            return path, cuda
    raise ToolchainError(
        f"There is no nvcc {wanted or f'{OLDEST_CUDA} or newer'}. Found: {_listing(found)}.",
        fix=f"Set CUDA_HOME to the toolkit's folder, or ask for a version found. {_OR_LOCKED}",
    )


def _gcc(cuda: CudaVersion) -> Path:
    usable = range(newest_gcc(cuda), _OLDEST_GCC - 1, -1)
    chosen = _from_environment("CUDAHOSTCXX", "CXX")[:1]
    candidates = chosen or ["g++", *(f"g++-{major}" for major in usable)]
    found = _versions(candidates, r"\) (\d+)\.\d+\.\d+.*\nCopyright .* Free Software Foundation")
    for path, major in found.items():
        if int(major) in usable:
            return path
    raise ToolchainError(
        f"CUDA {cuda} needs g++ {_OLDEST_GCC} to {usable[0]}. "
        f"Found{' in CUDAHOSTCXX or CXX' if chosen else ''}: {_listing(found)}.",
        fix=f"Install g++-{usable[0]}, or name one in CUDAHOSTCXX. {_OR_LOCKED}",
    )


def check_glibc(glibc: str, nvcc: Path, cuda: CudaVersion) -> None:
    """glibc 2.41 added sinpi and cospi as noexcept, which CUDA 12 declares without."""
    if cuda.major > 12 or numbers(glibc) < (2, 41):
        return
    header = nvcc.resolve().parent.parent / "include/crt/math_functions.h"
    if header.exists() and not re.search(rb"\bsinpi\(double x\)\s*noexcept", header.read_bytes()):
        raise ToolchainError(
            f"The math headers of CUDA {cuda} clash with those of this machine's glibc {glibc}.",
            fix=f"Use CUDA 13. {_OR_LOCKED}",
        )


def _cutlass_headers(folder: Path) -> Path:
    for headers in (folder / "include", folder):
        if (headers / "cutlass/cutlass.h").is_file():
            return headers
    raise RequestError(
        f"{folder} does not hold CUTLASS: it has no include/cutlass/cutlass.h.",
        fix="Give the root of a CUTLASS checkout, or its include folder.",
    )
