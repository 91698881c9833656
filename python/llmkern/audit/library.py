"""What one shared library holds and needs."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llmkern.audit import elf, fatbin
from llmkern.audit.coverage import Unit, loaded_on
from llmkern.audit.kernels import Kernels
from llmkern.audit.linkage import FATBIN_SECTION, Linkage
from llmkern.runtime.targets import CudaVersion, Target

_OPS_SECTION = "llmkern_ops"
_OP = struct.Struct("56s64s8x")  # llmkern::Op


@dataclass(frozen=True)
class LibraryReport:
    size: int
    gpu_code_size: int
    units: tuple[Unit, ...]
    linkage: Linkage
    ops: tuple[tuple[str, str], ...]  # In a variant, the kernel family and name of each op.

    @property
    def glibc(self) -> str:
        return self.linkage.glibc

    @property
    def needed(self) -> tuple[str, ...]:
        return self.linkage.needed

    @cached_property
    def kernels(self) -> frozenset[str]:
        return frozenset(kernel for unit in self.units for kernel in unit.kernels)

    @property
    def is_for_some_chips(self) -> bool:
        """Whether all its kernels use what only certain GPUs have, as those for sm_90a do."""
        targets = [target for unit in self.units if unit.kernels for target in unit.sass]
        return bool(targets) and all(target.suffix for target in targets)

    @property
    def ptx_cuda(self) -> CudaVersion | None:
        return max((u.ptx_cuda for u in self.units if u.kernels and u.ptx_cuda), default=None)

    @property
    def sass(self) -> tuple[Target, ...]:
        return tuple(sorted({target for unit in self.units for target in unit.sass}))

    @property
    def ptx(self) -> tuple[Target, ...]:
        return tuple(sorted({target for unit in self.units for target in unit.ptx}))


def inspect_library(path: Path, sms: Sequence[int] = ()) -> LibraryReport:
    """`sms` are the GPUs whose own code is to be searched for traps."""
    units: list[Unit] = []
    gpu_code_size = 0
    ops = []
    with elf.opened(path) as file:
        for section in file.sections():
            if section.name == FATBIN_SECTION:
                code = file.content(section)
                units += (Unit.of(entries, sms) for entries in fatbin.containers(code) if entries)
                gpu_code_size += len(code)
            elif section.name == _OPS_SECTION:
                records = _OP.iter_unpack(file.content(section)[:])
                ops = [(_text(kernel), _text(op)) for kernel, op in records]
    linkage = Linkage.read(path)
    linkage.imports  # noqa: B018  # Now, while the file is there and its faults are expected.
    return LibraryReport(path.stat().st_size, gpu_code_size, tuple(units), linkage, tuple(ops))


def has_machine_code(path: Path, sm: int) -> bool:
    """Whether any kernel runs natively on that GPU. It stops at the first that does."""
    with elf.opened(path) as file:
        sections = (file.content(s) for s in file.sections() if s.name == FATBIN_SECTION)
        chosen = (loaded_on(sm, found) for code in sections for found in fatbin.containers(code))
        return any(entry and entry.kind == "sass" and Kernels.of(entry).names for entry in chosen)


def gpu_code(path: Path) -> bytes:
    """A library's fatbin containers, for `fatbin.entries`."""
    with elf.opened(path) as file:
        return b"".join(file.content(s)[:] for s in file.sections() if s.name == FATBIN_SECTION)


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode()
