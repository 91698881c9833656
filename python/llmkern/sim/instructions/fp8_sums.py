"""The rounding of Hopper's FP8 tensor cores, as MMA-Sim (arXiv:2511.10909) describes it.

An instruction's products and the old sum are aligned to their largest exponent, and each is cut to
13 bits after the point. They are added exactly, and the result is cut to 13 such bits again.
"""

import numpy as np

from llmkern.sim.formats import F32, Array, Type

_FRACTION_BITS = 13
_EXPONENT_OF_ZERO = -1000


def _exponents(values: Array, kind: Type) -> Array:
    """As they are stored: subnormal numbers share the least."""
    stored = np.maximum(np.frexp(values)[1] - 1, kind.limits.minexp)
    return np.where(values == 0, _EXPONENT_OF_ZERO, stored)


def _last_place(exponents: Array) -> Array:
    return np.asarray(np.ldexp(1.0, np.maximum(exponents, F32.limits.minexp) - _FRACTION_BITS))


def multiply_add(left: Array, right: Array, previous: Array, kinds: tuple[Type, Type]) -> Array:
    """`left @ right + previous`, for stacks of float32 matrices."""
    by_row, by_column = _exponents(left, kinds[0]), _exponents(right, kinds[1])
    steps = range(left.shape[-1])
    largest = _exponents(previous, F32)
    for k in steps:  # A product is not normalised first.
        np.maximum(largest, by_row[:, :, k, None] + by_column[:, None, k], out=largest)

    unit = _last_place(largest)
    total = np.trunc(previous / unit)
    for k in steps:
        total += np.trunc(left[:, :, k, None] * right[:, None, k] / unit)
    total *= unit
    unit = _last_place(_exponents(total, F32))
    return np.asarray(np.trunc(total / unit) * unit, np.float32)
