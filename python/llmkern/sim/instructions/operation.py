"""Strict decoding: every modifier and operand of an instruction must be accounted for."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import numpy as np

from llmkern.sim.engine.access import Access
from llmkern.sim.engine.steps import Action, Blocking, Decoded, Reader
from llmkern.sim.engine.wave import Wave
from llmkern.sim.faults import Fault, unsupported
from llmkern.sim.formats import PRED, S32, S64, TYPES, Array, Type, raw
from llmkern.sim.ptx import operands
from llmkern.sim.ptx.body import Statement
from llmkern.sim.ptx.names import Label, Register, Variable

Writer = Callable[[Wave, Array], None]
Decoder = Callable[["Operation"], Action | Blocking]
_Decoder = TypeVar("_Decoder", bound=Decoder)

_DECODERS: dict[str, list[tuple[Collection[str] | None, Decoder]]] = {}
_BUILT_IN: dict[tuple[str | int, int], Register] = {}  # Immediates and special registers.


def decodes(*names: str, on: Collection[str] | None = None) -> Callable[[_Decoder], _Decoder]:
    """Register a decoder for opcodes that begin with one of `names` and end in a type of `on`."""

    def register(decoder: _Decoder) -> _Decoder:
        for name in names:
            _DECODERS.setdefault(name, []).append((on, decoder))
        return decoder

    return register


def decode(statement: Statement) -> Decoded:
    op = Operation(statement)
    guard = op.source(statement.guard, PRED) if statement.guard else None
    effect = None
    if not (statement.branches or statement.exits):
        effect = op.find_decoder()(op)
        if op.modifiers:
            raise unsupported(f"the modifier .{op.modifiers[0]} of {op.name}")
    return Decoded(effect, guard, frozenset(op.reads), frozenset(op.writes))


class Operation:
    def __init__(self, statement: Statement) -> None:
        self.statement = statement
        self.name = ""
        self.modifiers = statement.opcode.split(".")
        self.operands = operands.split(statement.operands)
        self.reads: set[Register] = set()
        self.writes: set[Register] = set()

    def find_decoder(self) -> Decoder:
        words = self.modifiers
        for length in range(len(words), 0, -1):
            self.name, self.modifiers = ".".join(words[:length]), words[length:]
            for types, decoder in _DECODERS.get(self.name, ()):
                if types is None or words[-1] in types:
                    return decoder
        raise unsupported(f"the instruction {self.statement.opcode}")

    # Modifiers

    def option(self, *choices: str) -> str:
        """Consume the first modifier that is among `choices`. Without one, the answer is empty."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return ""

    def flag(self, name: str) -> bool:
        return bool(self.option(name))

    def choice(self, *choices: str) -> str:
        if chosen := self.option(*choices):
            return chosen
        raise unsupported(f"{self.statement.opcode}: it wants one of {', '.join(choices)}")

    def require(self, *names: str) -> None:
        for name in names:
            self.choice(name)

    def ignore(self, *names: str) -> None:
        """For hints, and for modifiers that only the memory model gives a meaning."""
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in names]

    def numbers(self, pattern: str) -> list[int]:
        """Consume the modifier that matches, such as `m16n8k16`, and return its groups."""
        for modifier in self.modifiers:
            if match := re.fullmatch(pattern, modifier):
                self.modifiers.remove(modifier)
                return list(map(int, match.groups()))
        raise unsupported(f"the shape of {self.statement.opcode}")

    def type(self, allowed: Collection[str] = TYPES) -> Type:
        """Consume the first type that is left."""
        name = next((modifier for modifier in self.modifiers if modifier in TYPES), None)
        if name is None or name not in allowed:
            raise unsupported(f"the types of {self.statement.opcode}")
        self.modifiers.remove(name)
        return TYPES[name]

    # Operands

    def unpack(self, count: int, optional: int = 0) -> list[str]:
        """All operands. Absent optional ones are empty."""
        if not count <= len(self.operands) <= count + optional:
            raise unsupported(f"{self.statement.opcode} with {len(self.operands)} operands")
        return self.operands + [""] * (count + optional - len(self.operands))

    def constant(self, operand: str) -> int:
        value = operands.literal(operand)
        if value is None:
            raise unsupported(f"{self.name} with {operand} in place of a constant")
        return value

    def lookup(self, operand: str, kind: Type) -> Register | Variable:
        """What `operand` names. Unlike `source` and `sink`, this does not count as a use."""
        found = self.statement.scope.find(operand)
        if found and not isinstance(found, Label):
            return found
        if operand == "_":
            return Register(operand, kind.bits)
        if operand[0] == "%":
            return _BUILT_IN.setdefault((operand, 32), Register(operand, 32, special=True))
        value = operands.literal(operand, kind.bits if kind.name in ("f32", "f64") else 0)
        if value is None:
            raise unsupported(f"the operand {operand}")
        value = int(value != 0) if kind is PRED else value % (1 << kind.bits)
        return _BUILT_IN.setdefault((value, kind.bits), Register(operand, kind.bits, value))

    def register(self, operand: str, kind: Type) -> Register:
        found = self.lookup(operand, kind)
        if not isinstance(found, Register):
            raise unsupported(f"{self.name} with the address of {operand} as an operand")
        return found

    def vector(self, operand: str, kind: Type, uses: set[Register] | None = None) -> list[Register]:
        registers = [self.register(element, kind) for element in operands.elements(operand)]
        if uses is not None:
            uses.update(registers)
        return registers

    def source(self, operand: str, kind: Type) -> Reader:
        """Narrow floats are read as float32, and a packed pair as two elements a thread."""
        if operand[0] == "!":
            negated = self.source(operand[1:], PRED)
            return lambda wave: ~negated(wave)
        if kind.is_narrow:
            bits = self.source(operand, raw(kind.bits))
            return lambda wave: kind.widen(bits(wave))
        found, dtype = self.lookup(operand.strip("{ }"), kind), kind.element
        if isinstance(found, Variable):
            variable = found
            return lambda wave: wave.address_of(variable).astype(dtype)
        register = found
        self.reads.add(register)
        if register.bits != kind.bits:  # A wider register gives its low bits.
            stored, narrowed = raw(register.bits).element, raw(kind.bits).element
            return lambda wave: wave.registers[register].view(stored).astype(narrowed).view(dtype)

        def read(wave: Wave) -> Array:
            value = wave.registers[register]
            return value if value.dtype is dtype else value.view(dtype)

        return read

    def sink(self, operand: str, kind: Type) -> Writer:
        """Takes what `source` would give. Narrow floats are rounded to nearest."""
        if kind.is_narrow:
            bits, stored = self.sink(operand, raw(kind.bits)), raw(kind.bits).element
            return lambda wave, value: bits(wave, kind.round(value).view(stored))
        register = self.register(operand.strip("{ }"), kind)
        self.writes.add(register)
        if register.bits != kind.bits:
            return lambda wave, value: wave.write(register, extend(value, kind, register.bits))
        return lambda wave, value: wave.write(register, value)

    def compute(self, function: Callable[..., Array], result: Type, *sources: Type) -> Action:
        """The common form: one destination, then a source of each type."""
        destination, *rest = self.unpack(1 + len(sources))
        return apply(function, self.sink(destination, result), [*map(self.source, rest, sources)])

    def address(self, operand: str) -> Reader:
        """Gives the active threads' addresses alone."""
        parsed = operands.address(operand)
        if parsed is None:
            raise unsupported(f"the address {operand}")
        found = self.lookup(parsed.base, S64)
        narrow = isinstance(found, Register) and found.bits == 32
        base, offset = self.source(parsed.base, S32 if narrow else S64), parsed.offset
        if narrow:  # The sum wraps at 32 bits.
            return lambda wave: (wave.active.pick(base(wave)) + offset).astype(np.int64)
        return lambda wave: wave.active.pick(base(wave)) + offset

    def access(self, operand: str, width: int) -> Callable[[Wave], Access]:
        addresses = self.address(operand)
        return lambda wave: Access(addresses(wave), wave.active.threads, width)


def apply(function: Callable[..., Array], write: Writer, sources: Sequence[Reader]) -> Action:
    # Most of a kernel runs through here, so the usual cases build no list.
    match sources:
        case [a]:
            return lambda wave: write(wave, function(a(wave)))
        case [a, b]:
            return lambda wave: write(wave, function(a(wave), b(wave)))
        case [a, b, c]:
            return lambda wave: write(wave, function(a(wave), b(wave), c(wave)))
    return lambda wave: write(wave, function(*[source(wave) for source in sources]))


def extend(values: Array, kind: Type, bits: int) -> Array:
    """Fill a wider register: with the sign for a signed type, else with zeros."""
    natural = kind if kind.name[0] == "s" else raw(kind.bits)
    return values.view(natural.element).astype(raw(bits).element)


def require_whole_warps(wave: Wave) -> None:
    if not wave.active.whole_warps:
        raise Fault("illegal", "this instruction needs all 32 threads of a warp")
