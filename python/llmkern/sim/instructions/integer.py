"""Integer arithmetic."""

from collections.abc import Callable

import numpy as np

from llmkern.sim.engine.steps import Action
from llmkern.sim.engine.wave import Wave
from llmkern.sim.formats import B32, INTEGERS, TYPES, Array, Type
from llmkern.sim.instructions.operation import Operation, decodes
from llmkern.sim.ptx.names import Register

_CARRY = Register("CC.CF", 32)

_RULES: dict[str, tuple[int, Callable[..., Array]]] = {
    "add": (2, np.add),
    "sub": (2, np.subtract),
    # Division rounds towards zero. By zero it is unspecified, so it gives something conspicuous.
    "div": (2, lambda a, b: np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)),
    "rem": (2, lambda a, b: np.where(b == 0, ~np.zeros_like(a), np.fmod(a, b))),
    "min": (2, np.minimum),
    "max": (2, np.maximum),
    "abs": (1, np.abs),
    "neg": (1, np.negative),
}


@decodes(*_RULES, on=INTEGERS)
def arithmetic(op: Operation) -> Action:
    arity, function = _RULES[op.name]
    kind = op.type()
    if op.name in ("min", "max") and op.flag("relu"):
        return op.compute(lambda a, b: np.maximum(function(a, b), 0), kind, kind, kind)
    return op.compute(function, kind, *[kind] * arity)


@decodes("mul", "mad", on=INTEGERS)
def multiply(op: Operation) -> Action:
    half, kind = op.choice("lo", "hi", "wide"), op.type()
    result = _doubled(kind) if half == "wide" else kind

    def product(a: Array, b: Array) -> Array:
        if half == "hi":
            return _high_half(a, b, kind)
        full: Array = np.multiply(a, b, dtype=result.element)
        return full

    if op.name == "mul":
        return op.compute(product, result, kind, kind)
    return op.compute(lambda a, b, c: product(a, b) + c, result, kind, kind, result)


@decodes("mad.lo.cc", "madc.lo", "madc.hi", on=("u32",))
def multiply_with_carry(op: Operation) -> Action:
    takes, shift = op.name.startswith("madc"), 32 * op.name.endswith("hi")
    gives = not takes or op.flag("cc")
    kind, (destination, *sources) = op.type(), op.unpack(4)
    write, (a, b, c) = op.sink(destination, kind), (op.source(each, kind) for each in sources)
    op.reads.update([_CARRY] * takes)
    op.writes.update([_CARRY] * gives)

    def run(wave: Wave) -> None:
        total = (np.multiply(a(wave), b(wave), dtype=np.uint64) >> shift & 0xFFFFFFFF) + c(wave)
        if takes:
            total += wave.registers[_CARRY]
        write(wave, total.astype(np.uint32))
        if gives:
            wave.write(_CARRY, (total >> 32).astype(np.uint32))

    return run


def _doubled(kind: Type) -> Type:
    return TYPES[f"{kind.name[0]}{2 * kind.bits}"]


def _high_half(a: Array, b: Array, kind: Type) -> Array:
    wide = np.dtype(object) if kind.bits == 64 else _doubled(kind).element
    high: Array = a.astype(wide) * b.astype(wide) >> kind.bits
    return high.astype(kind.element)


@decodes("dp4a")
def dot_product(op: Operation) -> Action:
    left, right = (np.dtype(f"{op.type(('u32', 's32')).element.kind}1") for _ in range(2))

    def dot(a: Array, b: Array, c: Array) -> Array:
        products = np.multiply(a.view(left), b.view(right), dtype=np.int32)
        total: Array = products.reshape(-1, 4).sum(1).astype(np.uint32) + c
        return total

    return op.compute(dot, B32, B32, B32, B32)
