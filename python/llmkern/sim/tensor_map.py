"""TMA's tensor maps. They are opaque to kernels, so the layout of their 128 bytes is our own."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from llmkern.sim.faults import Fault

SIZE = 128
ALIGNMENT = 64
_MAGIC = b"TMAP"
# Bytes 8 to 15 hold only bit 85, in its real place, because host code clears it there.
_LAYOUT = struct.Struct("<4sBBBxQQ5Q5Q5H14x")
_BIT_85 = 1 << 21


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. Dimension 0 comes first, and is contiguous."""

    address: int
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes, from dimension 1.
    box: tuple[int, ...]
    swizzle_bytes: int = 16  # 16 is no swizzle.
    # Blackwell's bit 85. Some drivers set it for a smaller tensor that is not dense.
    assumes_128_kib: bool = False

    @property
    def dense(self) -> bool:
        return self.end - self.address == prod(self.shape) * self.element_bytes

    @property
    def end(self) -> int:
        """The address just past the tensor's last byte."""
        steps = zip(self.shape[1:], self.strides, strict=True)
        last_row = sum((size - 1) * stride for size, stride in steps)
        return self.address + last_row + self.shape[0] * self.element_bytes

    def problem(self) -> str | None:
        """Why the driver would refuse this map."""
        row = self.box[0] * self.element_bytes if self.box else 0
        rules = {
            "it must have 1 to 5 dimensions": 1 <= len(self.shape) <= 5,
            "the address must be a multiple of 16": self.address % 16 == 0,
            "each size must be from 1 to 2^32": all(0 < size <= 1 << 32 for size in self.shape),
            "each stride must be a multiple of 16 below 2^40": all(
                stride % 16 == 0 and stride < 1 << 40 for stride in self.strides
            ),
            "each side of the box must be from 1 to 256": all(0 < side <= 256 for side in self.box),
            "a row of the box must be a multiple of 16 bytes": row % 16 == 0,
            "a row of the box must fit in the swizzle's span": self.swizzle_bytes == 16
            or row <= self.swizzle_bytes,
        }
        return next((f"{rule}, in {self}" for rule, holds in rules.items() if not holds), None)

    def encode(self) -> bytes:
        def padded(values: Sequence[int]) -> list[int]:
            return [*values, *[0] * (5 - len(values))]

        head = _MAGIC, len(self.shape), self.element_bytes, self.swizzle_bytes
        axes = *padded(self.shape), *padded(self.strides), *padded(self.box)
        return _LAYOUT.pack(*head, self.assumes_128_kib * _BIT_85, self.address, *axes)


@lru_cache(maxsize=256)
def decode(encoded: bytes) -> TensorMap:
    magic, rank, element_bytes, swizzle_bytes, flags, address, *rest = _LAYOUT.unpack(encoded)
    if magic != _MAGIC:
        raise Fault("illegal", "its tensor map did not come from cuTensorMapEncodeTiled")
    shape, strides, box = rest[:rank], rest[5 : 4 + rank], rest[10 : 10 + rank]
    described = TensorMap(
        address, element_bytes, tuple(shape), tuple(strides), tuple(box), swizzle_bytes
    )
    if flags & _BIT_85 and described.end - address < 128 * 1024:
        raise Fault(
            "out-of-bounds",
            "the driver set bit 85 in the map of a tensor under 128 KiB, so TMA may read past it. "
            "The encoder that llmkern::driver_function returns clears the bit",
        )
    return described
