"""Whether tensors share memory.

A kernel's blocks run in any order, so one would read what another has already replaced. Views that
only interleave, like the keys and values of one cache, do not overlap.
"""

from collections import Counter
from functools import lru_cache
from typing import Any

from llmkern.ops.symbols import Operand
from llmkern.runtime.errors import ArgumentError

# The sizes, and their strides in bytes. The bytes of an element are the last dimension.
Layout = tuple[tuple[Any, ...], tuple[Any, ...]]
_MOST_CANDIDATES = 100_000


def layout(tensor: Any) -> Layout:
    size = tensor.dtype.itemsize
    return (*tensor.shape, size), (*(stride * size for stride in tensor.stride()), 1)


def span(layout: Layout) -> Any:
    """The bytes from its first to its last, unless it is empty."""
    steps = [(size - 1) * stride for size, stride in zip(*layout, strict=True)]
    return sum(reversed(steps), 1)  # Sizes that vary come last, so the others fold into a constant.


def refuse_own(name: str, written: Operand) -> None:
    """Each step must clear all that the finer dimensions span."""
    reach = 0
    for stride, size in sorted(zip(written.strides, written.shape, strict=True)):
        if stride <= reach and size > 1 and written.numel():
            raise ArgumentError(
                f"{name} is written to, but its elements overlap (strides {written.strides}).",
                fix="Pass a tensor with memory of its own, not an expanded view.",
            )
        reach += stride * (size - 1)


def refusal(written: str, other: str) -> ArgumentError:
    return ArgumentError(
        f"{written} is written to, but it overlaps {other}.",
        fix=f"Give {written} memory of its own, or pass a clone of {other}.",
    )


def lie_alike(a: Layout, b: Layout) -> bool:
    return a == b or (
        a[0] == b[0] and all(n == 1 or x == y for n, x, y in zip(*a, b[1], strict=True))
    )


@lru_cache(maxsize=1024)
def share_a_byte(a: Layout, b: Layout, distance: int) -> bool:
    """Whether they do, with `b` so many bytes after `a`. Layouts too tangled to tell count as yes.

    Counting a's bytes from its first and b's from its last, a shared byte is a sum of both tensors'
    strides that reaches b's last byte. From the longest stride down, few multiples leave a rest
    that the shorter ones can still make up.
    """
    most: Counter[int] = Counter()
    for size, stride in zip(a[0] + b[0], a[1] + b[1], strict=True):
        if not size:
            return False
        most[stride] += size - 1
    del most[0]
    rests, reach = {distance + span(b) - 1}, span(a) + span(b) - 2
    for stride in sorted(most, reverse=True):
        reach -= stride * most[stride]
        counts = {
            rest: range(max(-((reach - rest) // stride), 0), min(rest // stride, most[stride]) + 1)
            for rest in rests
        }
        if sum(map(len, counts.values())) > _MOST_CANDIDATES:
            return True
        rests = {rest - stride * count for rest in rests for count in counts[rest]}
    return 0 in rests
