"""What one shared library holds and needs."""

import struct
from dataclasses import dataclass
from pathlib import Path

from llmkern.audit import fatbin
from llmkern.audit.coverage import Unit
from llmkern.audit.elf import Elf, glibc_needed, parsing
from llmkern.runtime.targets import Target

_FATBIN_SECTION = ".nv_fatbin"
_OPS_SECTION = "llmkern_ops"
_OP = struct.Struct("56s64s8x")  # llmkern::Op


@dataclass(frozen=True)
class LibraryReport:
    size: int
    gpu_code_size: int
    units: tuple[Unit, ...]
    glibc: str  # The oldest glibc that can load it; empty if it uses none.
    needed: tuple[str, ...]  # The libraries that it links.
    rpath: tuple[str, ...]
    imports: tuple[str, ...]  # The symbols that it cannot load without.
    ops: tuple[tuple[str, str], ...]  # In a variant, the kernel family and name of each op.

    @property
    def sass(self) -> tuple[Target, ...]:
        return tuple(sorted({target for unit in self.units for target in unit.sass}))

    @property
    def ptx(self) -> tuple[Target, ...]:
        return tuple(sorted({target for unit in self.units for target in unit.ptx}))


def inspect_library(path: Path) -> LibraryReport:
    units: list[Unit] = []
    glibc: tuple[int, ...] = ()
    gpu_code_size = 0
    needed, rpath, imports, ops = [], [], [], []
    with path.open("rb") as stream, parsing():
        elf = Elf(stream)
        for section in elf.sections():
            if section.name == _FATBIN_SECTION:
                code = elf.content(section)
                units += map(Unit.of, filter(None, fatbin.containers(code)))
                gpu_code_size += len(code)
            elif section.name == _OPS_SECTION:
                records = _OP.iter_unpack(elf.content(section)[:])
                ops = [(_text(kernel), _text(op)) for kernel, op in records]
            elif section["sh_type"] == "SHT_GNU_verneed":
                glibc = max(glibc_needed(section), default=())
            elif section["sh_type"] == "SHT_DYNSYM":
                imports = [s.name for s in elf.symbols(section) if not (s.defined or s.weak)]
            elif section["sh_type"] == "SHT_DYNAMIC":
                needed = [tag.needed for tag in section.iter_tags("DT_NEEDED")]
                rpath = [tag.rpath for tag in section.iter_tags("DT_RPATH")]
                rpath += [tag.runpath for tag in section.iter_tags("DT_RUNPATH")]
    return LibraryReport(
        size=path.stat().st_size,
        gpu_code_size=gpu_code_size,
        units=tuple(units),
        glibc=".".join(map(str, glibc)),
        needed=tuple(needed),
        rpath=tuple(folder for folders in rpath for folder in folders.split(":")),
        imports=tuple(filter(None, imports)),
        ops=tuple(ops),
    )


def gpu_code(path: Path) -> bytes:
    """A library's fatbin containers, for `fatbin.entries`."""
    with path.open("rb") as stream, parsing():
        elf = Elf(stream)
        return b"".join(elf.content(s)[:] for s in elf.sections() if s.name == _FATBIN_SECTION)


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode()
