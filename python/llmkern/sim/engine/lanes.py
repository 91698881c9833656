"""Sets of a wave's threads."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from llmkern.sim.formats import Array

WARP = 32


class Lanes:
    """An immutable set of threads. It is false when empty."""

    def __init__(self, mask: Array) -> None:
        self.mask = mask
        self.count = int(np.count_nonzero(mask))
        self.is_everyone = self.count == mask.size

    def __bool__(self) -> bool:
        return self.count > 0

    def __or__(self, other: Lanes | None) -> Lanes:
        return Lanes(self.mask | other.mask) if other else self

    def __sub__(self, other: Lanes) -> Lanes:
        return Lanes(self.mask > other.mask) if other else self

    def where(self, condition: Array) -> Lanes:
        chosen = Lanes(self.mask & condition)
        return self if chosen.count == self.count else chosen

    def of_warps(self, condition: Array) -> Lanes:
        """Those in the warps for which `condition` holds."""
        return self.where(condition.repeat(WARP))

    @cached_property
    def threads(self) -> Array:
        return self.mask.nonzero()[0]

    @cached_property
    def bits(self) -> Array:
        """Each warp's members as a 32-bit mask."""
        return lane_bits(self.mask)

    @cached_property
    def warps(self) -> Array:
        """The warps with a member."""
        return self.bits.nonzero()[0]

    @cached_property
    def warp_set(self) -> int:
        """The same, as the bits of an integer."""
        return int.from_bytes(np.packbits(self.bits != 0, bitorder="little").tobytes(), "little")

    @cached_property
    def whole_warps(self) -> bool:
        return self.count == WARP * len(self.warps)

    @cached_property
    def leaders(self) -> Array:
        """The first member of each warp."""
        return self.threads[self.threads.searchsorted(self.warps * WARP)]

    def pick(self, values: Array) -> Array:
        """The members' elements along the last axis."""
        if self.is_everyone:
            return values
        if values.ndim > 1 and self.whole_warps:
            return (
                values.reshape(len(values), -1, WARP).take(self.warps, 1).reshape(len(values), -1)
            )
        return values.take(self.threads, -1)

    def place(self, rows: Array, values: Array) -> None:
        """The reverse of `pick`, for a stack of registers."""
        if self.whole_warps:
            rows.reshape(len(rows), -1, WARP)[:, self.warps] = values.reshape(len(rows), -1, WARP)
        else:
            rows[:, self.threads] = values


def lane_bits(mask: Array) -> Array:
    return np.packbits(mask, bitorder="little").view(np.uint32)
