"""What a name in PTX can stand for, and the scopes that resolve it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from math import prod

from llmkern.runtime.errors import SimulationError

_VARIABLE = re.compile(
    r"(?P<linkage>(?:\.(?:extern|visible|weak|common)\s+)*)"
    r"\.(?P<space>shared|global|const|local|param)\s*(?:\.align\s+(?P<align>\d+)\s*)?"
    r"(?:\.v(?P<vector>\d)\s*)?\.[a-z]+(?P<bits>\d+)\s+"
    r"(?:\.ptr\s*(?:\.(?:shared|global|const|local)\s*)?(?:\.align\s+\d+\s*)?)?"
    r"(?P<name>[\w$%]+)\s*(?P<extents>(?:\[\d*\])*)\s*(?:=\s*(?P<initial>.*))?",
    re.S,
)
_REGISTERS = re.compile(r"\.reg\s*\.(?:pred|[a-z]+(\d+)(x2)?)\s+(.*)", re.S)


@dataclass(frozen=True, eq=False)
class Register:
    """Compared by identity, as inline assembly declares the same name again and again."""

    name: str
    bits: int  # 1 for a predicate.
    constant: int | None = None  # An immediate operand is a register that nothing writes.
    special: bool = False


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    space: str
    element_bytes: int
    size: int  # 0 for dynamic shared memory.
    align: int
    initial: str = ""

    @classmethod
    def parse(cls, text: str, space: str | None = None) -> Variable:
        match = _VARIABLE.fullmatch(text.strip())
        if not match:
            raise SimulationError(
                f"The simulator cannot read the declaration `{text.strip()}`.", code="unsupported"
            )
        element = int(match["bits"]) // 8
        unit = element * int(match["vector"] or 1)
        count = prod(int(extent or 0) for extent in re.findall(r"\[(\d*)\]", match["extents"]))
        align = int(match["align"] or unit)
        space = space or match["space"]
        return cls(match["name"], space, element, unit * count, align, match["initial"] or "")


@dataclass(eq=False)
class Label:
    position: int = -1  # Of the statement that follows it.
    table: tuple[str, ...] = ()  # The labels of a `.branchtargets` list.


@dataclass(eq=False)
class Scope:
    parent: Scope | None = None
    names: dict[str, Register | Variable | Label] = field(default_factory=dict)
    _families: dict[str, int] = field(default_factory=dict)  # `%r<99>` is the family `%r`.

    def declare_registers(self, text: str) -> None:
        match = _REGISTERS.fullmatch(text)
        if not match:
            raise SimulationError(
                f"The simulator cannot read the declaration `{text}`.", code="unsupported"
            )
        bits = int(match[1] or 1) * (2 if match[2] else 1)
        for name in map(str.strip, match[3].split(",")):
            if "<" in name:
                self._families[name.partition("<")[0]] = bits
            else:
                self.names[name] = Register(name, bits)

    def find(self, name: str) -> Register | Variable | Label | None:
        if found := self.names.get(name):
            return found
        family = name.rstrip("0123456789")
        if family != name and family in self._families:
            return self.names.setdefault(name, Register(name, self._families[family]))
        return self.parent.find(name) if self.parent else None


def lay_out(variables: list[Variable], start: int = 0) -> tuple[dict[Variable, int], int]:
    """Each variable's offset, and where the last one ends."""
    offsets = {}
    for variable in variables:
        offsets[variable] = start + -start % variable.align
        start = offsets[variable] + variable.size
    return offsets, start
