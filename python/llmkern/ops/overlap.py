"""Refusing to write to memory that the same op reads or writes through another tensor.

A kernel's blocks run in any order, so one would read what another has already replaced. Views that
only interleave, like the keys and values of one cache, do not overlap.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from llmkern.runtime.errors import ArgumentError
from llmkern.runtime.operands import Operand

Permit = Sequence[tuple[Operand | None, Operand | None]]  # See Plan.permit.
_MOST_CANDIDATES = 100_000


class Guard:
    """Keeps one of an op's arguments, which it writes to, apart from itself and from the rest."""

    __slots__ = "_arguments", "_names", "_others", "written"

    def __init__(self, written: Operand, names: Sequence[str], arguments: Sequence[Any]) -> None:
        self.written, self._names, self._arguments = written, names, arguments
        self._others = [each for each in arguments if type(each) is Operand and each is not written]
        if _overlaps_itself(written):
            raise ArgumentError(
                f"{self._name(written)} is written to, but its elements overlap "
                f"(strides {written.strides}).",
                fix="Pass a tensor with memory of its own, not an expanded view.",
            )

    def check(self, addresses: Sequence[int], permits: Sequence[Permit]) -> None:
        written = self.written
        start = addresses[written.index]
        end = start + written.span
        for other in self._others:
            address = addresses[other.index]
            if (
                address < end
                and start < address + other.span
                and share_a_byte(written, other, address - start)
                and not _is_permitted(written, other, addresses, permits)
            ):
                name, other_name = self._name(written), self._name(other)
                raise ArgumentError(
                    f"{name} is written to, but it overlaps {other_name}.",
                    fix=f"Give {name} memory of its own, or pass a clone of {other_name}.",
                )

    def _name(self, operand: Operand) -> str:
        return self._names[self._arguments.index(operand)]


def _is_permitted(
    written: Operand, other: Operand, addresses: Sequence[int], permits: Sequence[Permit]
) -> bool:
    for permit in permits:
        if written in permit[0] and other in permit[0]:
            for a, b in permit:
                if a and b:
                    if addresses[a.index] != addresses[b.index] or not _lie_alike(a, b):
                        return False
                elif a or b:
                    return False
            return True
    return False


def _dimensions(operand: Operand) -> Iterator[tuple[int, int]]:
    """The stride in bytes and the last index of each, with an element's bytes as one more."""
    yield 1, operand.dtype.itemsize - 1
    for size, stride in zip(operand.shape, operand.strides, strict=True):
        if size > 1:
            yield stride * operand.dtype.itemsize, size - 1


@lru_cache(maxsize=256)
def _lie_alike(a: Operand, b: Operand) -> bool:
    return a.shape == b.shape and list(_dimensions(a)) == list(_dimensions(b))


@lru_cache(maxsize=256)
def _overlaps_itself(operand: Operand) -> bool:
    """Each step must clear all that the finer dimensions span."""
    span = 0
    for stride, size in sorted(zip(operand.strides, operand.shape, strict=True)):
        if size > 1 and stride <= span:
            return operand.span > 0
        span += stride * (size - 1)
    return False


@lru_cache(maxsize=1024)
def share_a_byte(a: Operand, b: Operand, distance: int) -> bool:
    """Whether they do, with `b` so many bytes after `a`. Layouts too tangled to tell count as yes.

    Counting a's bytes from its first and b's from its last, a shared byte is a sum of both tensors'
    strides that reaches b's last byte. From the longest stride down, few multiples leave a rest
    that the shorter ones can still make up.
    """
    most: Counter[int] = Counter()
    for stride, last in (*_dimensions(a), *_dimensions(b)):
        most[stride] += last
    del most[0]
    rests, reach = {distance + b.span - 1}, a.span + b.span - 2
    for stride in sorted(most, reverse=True):
        reach -= stride * most[stride]
        counts = {
            rest: range(max(-((reach - rest) // stride), 0), min(rest // stride, most[stride]) + 1)
            for rest in rests
        }
        if sum(map(len, counts.values())) > _MOST_CANDIDATES:
            return True
        rests = {rest - stride * count for rest in rests for count in counts[rest]}
    return 0 in rests and a.span > 0 and b.span > 0
