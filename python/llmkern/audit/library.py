"""What one shared library holds and needs."""

import struct
from dataclasses import dataclass
from pathlib import Path

from llmkern.audit import elf, fatbin
from llmkern.audit.coverage import Unit
from llmkern.audit.linkage import Linkage
from llmkern.runtime.targets import Target

_FATBIN_SECTION = ".nv_fatbin"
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

    @property
    def sass(self) -> tuple[Target, ...]:
        return tuple(sorted({target for unit in self.units for target in unit.sass}))

    @property
    def ptx(self) -> tuple[Target, ...]:
        return tuple(sorted({target for unit in self.units for target in unit.ptx}))


def inspect_library(path: Path) -> LibraryReport:
    units: list[Unit] = []
    gpu_code_size = 0
    ops = []
    with elf.opened(path) as file:
        for section in file.sections():
            if section.name == _FATBIN_SECTION:
                code = file.content(section)
                units += map(Unit.of, filter(None, fatbin.containers(code)))
                gpu_code_size += len(code)
            elif section.name == _OPS_SECTION:
                records = _OP.iter_unpack(file.content(section)[:])
                ops = [(_text(kernel), _text(op)) for kernel, op in records]
    linkage = Linkage.read(path)
    linkage.imports  # noqa: B018  # Now, while the file is there and its faults are expected.
    return LibraryReport(path.stat().st_size, gpu_code_size, tuple(units), linkage, tuple(ops))


def gpu_code(path: Path) -> bytes:
    """A library's fatbin containers, for `fatbin.entries`."""
    with elf.opened(path) as file:
        return b"".join(file.content(s)[:] for s in file.sections() if s.name == _FATBIN_SECTION)


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode()
