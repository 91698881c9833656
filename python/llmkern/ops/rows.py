"""Tensors with any leading dimensions, as the matrices that the quantisation kernels take."""

import math

import torch
from torch import Tensor

from llmkern.ops import checks
from llmkern.runtime.errors import ArgumentError

MAX_EXTENT = 1 << 30  # The kernels count rows and columns in 32 bits, tile overhang included.


def count(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def matrix(tensor: Tensor) -> Tensor:
    """`tensor` with its leading dimensions flattened: a view if there is one."""
    return tensor if tensor.ndim == 2 else tensor.reshape(count(tensor), tensor.shape[-1])


def destination(out: Tensor) -> Tensor:
    """A matrix of dense rows to write `out`'s values to. Pass it to `deliver` afterwards."""
    rows = matrix(out)
    return rows if rows.stride(1) == 1 else rows.new_empty(rows.shape)


def deliver(rows: Tensor, out: Tensor) -> None:
    if rows is not out and rows.data_ptr() != out.data_ptr():
        out.copy_(rows.view(out.shape))


def dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def check_extents(name: str, *extents: int) -> None:
    if max(extents) > MAX_EXTENT:
        raise ArgumentError(
            f"{name} is {' by '.join(map(str, extents))}, but a side can be at most {MAX_EXTENT}.",
            fix="Work on it in parts.",
        )


def check_per_token(name: str, value: Tensor, dtype: torch.dtype, tokens: Tensor) -> None:
    """Require one value, or one for each row of `tokens`."""
    checks.tensor(name, value, (dtype,), tokens.device)
    if value.numel() == 1:
        return
    shape, leading = value.shape, tokens.shape[:-1]
    if shape[-1] == 1 and shape[:-1] == leading:
        return
    if shape != leading and shape != (count(tokens), 1) and shape != (count(tokens),):
        raise checks.wrong_shape(name, value, f"{(*leading, 1)} or (1,)")
