"""Which of a library's kernels run on which GPU."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

from llmkern.audit.elf import Elf
from llmkern.audit.fatbin import Entry
from llmkern.runtime.targets import Target

_KERNEL_MARK = 0x10  # In a cubin symbol's st_other.


@dataclass(frozen=True)
class Unit:
    """One compiled source file. Projects often compile each for different targets."""

    sass: frozenset[Target]
    ptx: frozenset[Target]
    kernels: frozenset[str]

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> "Unit":
        # Every entry has the same kernels, and the smallest cubin is the quickest to ask.
        sample = min(entries, key=lambda entry: (entry.kind == "ptx", entry.size))
        return cls(
            sass=frozenset(entry.target for entry in entries if entry.kind == "sass"),
            ptx=frozenset(entry.target for entry in entries if entry.kind == "ptx"),
            kernels=_kernels(sample),
        )


@dataclass(frozen=True)
class Coverage:
    """A library's kernels on one GPU."""

    native: frozenset[str]
    from_ptx: frozenset[str]  # The driver has to compile these first.
    missing: frozenset[str]

    @classmethod
    def of(cls, units: Sequence[Unit], sm: int) -> "Coverage":
        native: set[str] = set()
        from_ptx: set[str] = set()
        missing: set[str] = set()
        for unit in units:
            if any(target.runs_on(sm) for target in unit.sass):
                native |= unit.kernels
            elif any(_ptx_compiles_for(target, sm) for target in unit.ptx):
                from_ptx |= unit.kernels
            else:
                missing |= unit.kernels
        return cls(
            frozenset(native), frozenset(from_ptx - native), frozenset(missing - native - from_ptx)
        )

    @property
    def total(self) -> int:
        return len(self.native) + len(self.from_ptx) + len(self.missing)

    @property
    def verdict(self) -> str:
        if self.missing:
            return "partly" if self.native or self.from_ptx else "no"
        return "from-ptx" if self.from_ptx else "yes"


def _ptx_compiles_for(target: Target, sm: int) -> bool:
    return target.runs_on(sm) if target.suffix else target.sm <= sm


def _kernels(entry: Entry) -> frozenset[str]:
    if entry.kind == "ptx":
        names = re.findall(rb"\.entry\s+([\w$]+)", entry.payload())
        return frozenset(name.decode() for name in names)
    cubin = Elf(io.BytesIO(entry.payload()))
    table = next(cubin.sections("SHT_SYMTAB"), None)
    symbols = cubin.symbols(table) if table else ()
    return frozenset(s.name for s in symbols if s.section and s.other & _KERNEL_MARK)
