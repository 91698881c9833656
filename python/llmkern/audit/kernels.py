"""The kernels in one cubin or one PTX module, and which of them are only a trap.

Where a target lacks an instruction, projects compile a trap or a failed assertion in place of a
kernel's body. Such a kernel is told by this: it can trap, and touches no memory but its own stack.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from llmkern.audit.elf import name_at, parsing
from llmkern.audit.fatbin import Entry

_SECTION = struct.Struct("<4xI16xQQI20x")  # Type, offset, size, link.
_SYMBOL_TABLE, _CALL_GRAPH = 2, 0x70000001
_KERNEL_MARK = 0x10  # In a cubin symbol's st_other.
_LARGEST_STUB = 2048  # Bytes of machine code: enough to print a message first.
_FIRST_WIDE_SM = 70  # From here on an instruction has 16 bytes, and opens with its opcode.
_OPCODE_BITS = 0x1FF
_BPT = 0x15C
# From LD to RED, but for LDC, LDL and STL; then LDGSTS and the bulk copies of sm90.
_MEMORY = {*range(0x180, 0x18F), *range(0x1A2, 0x1AF), *range(0x1B4, 0x1BC)} - {0x182, 0x183, 0x187}

_PTX_FUNCTION = re.compile(rb"\.(entry|func)\s+([\w$]*)")
_PTX_TRAP = re.compile(rb"\btrap;|\bbrkpt;|__assertfail")
_PTX_WORK = re.compile(
    rb"\s(?:ld|st|atom|red|cp|tex|sust)\.(?!param|local|const)"
    rb"|\scall[.\w]*\s+(?:\(\w+\),\s+)?(?!vprintf|__assertfail)[\w%]"
)


@dataclass(frozen=True)
class Kernels:
    names: frozenset[str]
    traps: frozenset[str]

    @classmethod
    def of(cls, entry: Entry, find_traps: bool = False) -> "Kernels":
        with parsing():
            return (_in_ptx if entry.kind == "ptx" else _in_cubin)(entry, find_traps)


def _in_ptx(entry: Entry, find_traps: bool) -> Kernels:
    parts = _PTX_FUNCTION.split(entry.payload())
    functions = zip(parts[1::3], parts[2::3], parts[3::3], strict=True)
    bodies = {name.decode(): body for kind, name, body in functions if kind == b"entry"}
    traps = (
        n for n, body in bodies.items() if not _PTX_WORK.search(body) and _PTX_TRAP.search(body)
    )
    return Kernels(frozenset(bodies), frozenset(traps if find_traps else ()))


def _in_cubin(entry: Entry, find_traps: bool) -> Kernels:
    cubin = _Cubin(entry.payload())
    symbols = cubin.symbols()
    kernels = {
        name: section for name, other, section in symbols if section and other & _KERNEL_MARK
    }
    if not find_traps or entry.target.sm < _FIRST_WIDE_SM:
        return Kernels(frozenset(kernels), frozenset())
    small = {n: cubin.content(s) for n, s in kernels.items() if cubin.size(s) <= _LARGEST_STUB}
    idle = {n: opcodes for n, code in small.items() if not (opcodes := _opcodes(code)) & _MEMORY}
    asserting = {symbols[a][0] for a, b in cubin.calls() if symbols[b][0] == "__assertfail"}
    traps = (name for name, opcodes in idle.items() if _BPT in opcodes or name in asserting)
    return Kernels(frozenset(kernels), frozenset(traps))


def _opcodes(code: bytes) -> set[int]:
    return {word & _OPCODE_BITS for (word,) in struct.iter_unpack("<H14x", code)}


class _Cubin:
    """A 64-bit ELF file. A library has thousands, too many to open each with pyelftools."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        start, count = struct.unpack_from("<40xQ12xH", data)
        count = count or _SECTION.unpack_from(data, start)[2]  # Where too many for the header go.
        self._sections = list(_SECTION.iter_unpack(data[start : start + count * _SECTION.size]))

    def size(self, section: int) -> int:
        return int(self._sections[section][2])

    def content(self, section: int) -> bytes:
        _, start, size, _ = self._sections[section]
        return self._data[start : start + size]

    def symbols(self) -> list[tuple[str, int, int]]:
        """Each one's name, st_other and section."""
        for table in self._of_type(_SYMBOL_TABLE):
            names = self.content(self._sections[table][3])
            rows = struct.iter_unpack("<IxBH16x", self.content(table))
            return [(name_at(names, start), other, section) for start, other, section in rows]
        return []

    def calls(self) -> list[tuple[int, int]]:
        """Pairs of symbols, by their numbers: a caller, and whom it calls."""
        graph = b"".join(map(self.content, self._of_type(_CALL_GRAPH)))
        return [pair for pair in struct.iter_unpack("<ii", graph) if min(pair) > 0]

    def _of_type(self, wanted: int) -> Iterator[int]:
        return (number for number, section in enumerate(self._sections) if section[0] == wanted)
