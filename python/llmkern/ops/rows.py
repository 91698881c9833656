"""Tensors with any leading dimensions, as the matrices that the quantisation kernels take."""

import math
from typing import Any

import torch
from torch import Tensor

from llmkern.ops import checks
from llmkern.ops.plan import Plan
from llmkern.runtime.errors import ArgumentError

MAX_EXTENT = 1 << 30  # The kernels count rows and columns in 32 bits, tile overhang included.


def count(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def matrix(operand: Any) -> Any:
    """A view of `operand` with its leading dimensions flattened and dense rows, or None."""
    *leading, (columns, column_stride) = zip(operand.shape, operand.strides, strict=True)
    leading = [dimension for dimension in leading if dimension[0] > 1]
    rows, row_stride = 1, leading[-1][1] if leading else columns
    for size, stride in reversed(leading):
        if stride != rows * row_stride:
            return None
        rows *= size
    dense = column_stride == 1 or columns < 2
    return operand.view((rows, columns), (row_stride, 1)) if dense else None


def destination(plan: Plan, out: Tensor) -> Any:
    """`out`, or a tensor to write in its place if it is no `matrix`. Then call `deliver`."""
    return out if matrix(out) else plan.new(out)


def deliver(plan: Plan, result: Tensor, out: Tensor) -> None:
    if result is not out:
        plan.run(Tensor.copy_, out, result)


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
