"""Refusing a library whose kernels compiled, but cannot multiply.

Where a target or a toolkit lacks an instruction, CUTLASS compiles a breakpoint in its place, or
nothing at all, and the build succeeds. The PTX that a library carries shows both.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llmkern.audit import fatbin
from llmkern.audit.library import gpu_code
from llmkern.project.matrix import Matrix
from llmkern.runtime.errors import BuildError
from llmkern.runtime.manifest import Variant

_FUNCTION = re.compile(r"\.(entry|func)\s+([\w$]*)")
_TENSOR_CORE = re.compile(r"mma(\.sync|\.sp|_async|\.cta_group|\.ws)")  # Every generation's.
_SHOWN_NAME = 100  # Characters. The mangled names of templates run to thousands.


@dataclass(frozen=True)
class _Kernel:
    name: str  # Mangled, which keeps the function's own name in one piece.
    multiplies: bool
    traps: bool


def check(matrix: Matrix, variant: Variant, library: Path) -> None:
    kernels = list(_kernels(library))
    claimed: set[_Kernel] = set()
    for family in variant.kernels:
        names = matrix.kernels[family].tensor_cores
        named = {kernel for kernel in kernels for name in names if name in kernel.name}
        if names and not named:
            raise BuildError(
                f"{variant.name} has no kernel named {' or '.join(names)}, as {family} claims.",
                fix=f"List its __global__ functions under kernels.{family}.tensor_cores.",
            )
        claimed |= named

    for kernel in kernels:
        if kernel in claimed:
            broken = kernel.traps or not kernel.multiplies
        else:
            broken = kernel.traps and not kernel.multiplies
        if broken:
            raise _cannot_multiply(variant, kernel)


def _cannot_multiply(variant: Variant, kernel: _Kernel) -> BuildError:
    fault = "traps in place of" if kernel.traps else "none of its"
    return BuildError(
        f"{variant.name} was compiled, but a kernel holds {fault} tensor-core instructions.\n"
        f"  {kernel.name[:_SHOWN_NAME]}\n"
        f"It needs a target other than {variant.target}, or a CUDA newer than {variant.cuda}.",
        fix="In the matrix file, give the target its suffix (90a, 120f), or keep the kernel out of "
        "this variant with sms, min_sm or min_cuda.",
    )


def _kernels(library: Path) -> Iterator[_Kernel]:
    for entry in fatbin.entries(gpu_code(library)):
        if entry.kind == "ptx":
            parts = _FUNCTION.split(entry.payload().decode(errors="replace"))
            for kind, name, body in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
                if kind == "entry":
                    yield _Kernel(name, bool(_TENSOR_CORE.search(body)), "brkpt;" in body)
