"""Checks of arguments, shared by the ops so that every path refuses the same input alike."""

import operator
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from llmkern._C import kernels
from llmkern.runtime.errors import ArgumentError

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)


def tensor(
    name: str, value: object, dtypes: Sequence[torch.dtype], device: torch.device | None = None
) -> None:
    """Require a tensor of one of `dtypes`, on `device` if given, that needs no gradient."""
    if not isinstance(value, Tensor):
        raise ArgumentError(f"{name} must be a tensor, but is {type(value).__name__}.")
    if value.dtype not in dtypes:
        raise ArgumentError(
            f"{name} must be {' or '.join(map(str, dtypes))}, but is {value.dtype}.",
            fix=f"Pass {name}.to({dtypes[0]}).",
        )
    if device is not None and value.device != device:
        raise ArgumentError(
            f"{name} is on {value.device}, but the other tensors are on {device}.",
            fix=f'Pass {name}.to("{device}").',
        )
    if value.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            f"{name} requires a gradient, but llmkern's kernels are forward-only.",
            fix="Call them under torch.inference_mode() or torch.no_grad().",
        )


def floats(
    name: str, value: object, dtypes: Sequence[torch.dtype], device: torch.device | None = None
) -> None:
    """Like `tensor` for a kernel that takes `dtypes`. The PyTorch path takes every float dtype."""
    if isinstance(value, Tensor) and value.dtype not in dtypes and not kernels.serves(value):
        dtypes = FLOAT_DTYPES
    tensor(name, value, dtypes, device)


def broadcasts(
    name: str,
    value: Tensor,
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    shape: tuple[int, ...],
) -> None:
    """Like `tensor`, for one that can be expanded to `shape`."""
    tensor(name, value, dtypes, device)
    sizes = value.shape
    fits = len(sizes) <= len(shape)
    for dim in range(-len(sizes), 0):
        fits = fits and (sizes[dim] == 1 or sizes[dim] == shape[dim])
    if not fits:
        raise wrong_shape(name, value, f"{shape}, or one that broadcasts to it")


def indices(name: str, value: Tensor, length: int, device: torch.device) -> Tensor:
    """Require so many int32, and return them contiguous."""
    tensor(name, value, (torch.int32,), device)
    if value.shape != (length,):
        raise wrong_shape(name, value, (length,))
    return value.contiguous()


def boundaries(name: str, value: Tensor, device: torch.device) -> Tensor:
    """Like `indices`, for cumulative lengths, which tell how many sequences there are."""
    tensor(name, value, (torch.int32,), device)
    if value.ndim != 1 or not value.shape[0]:
        raise wrong_shape(name, value, "(batch + 1,)")
    return value.contiguous()


def count(name: str, value: object) -> int:
    """A number of things, from any kind of integer. Reading a tensor's waits for its GPU."""
    if not isinstance(value, (int, torch.SymInt)):
        if not hasattr(value, "__index__"):
            raise ArgumentError(f"{name} must be an integer, but is {type(value).__name__}.")
        value = operator.index(value)
    if value < 0:
        raise ArgumentError(f"{name} must not be negative, but is {value}.")
    return cast(int, value)


def wrong_shape(name: str, value: Tensor, wanted: object) -> ArgumentError:
    """The error for a shape other than `wanted`, which is a tuple or a description."""
    return ArgumentError(f"{name} must have shape {wanted}, but has {tuple(value.shape)}.")


def writable(name: str, value: Tensor) -> None:
    """Refuse to write to a view in which two elements may share their memory."""
    if value.is_contiguous():
        return
    dims = [dim for dim in zip(value.stride(), value.shape, strict=True) if dim[1] > 1]
    for index, (stride, _) in enumerate(dims):
        # Each step must clear all that the finer dimensions span. (torch.compile cannot sort.)
        span = 0
        for other, (step, size) in enumerate(dims):
            if other != index and step <= stride:
                span += step * (size - 1)
        if stride <= span:
            raise ArgumentError(
                f"{name} is written to, but its elements overlap (strides {value.stride()}).",
                fix="Pass a tensor with memory of its own, not an expanded view.",
            )


def output(
    name: str, value: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    """Require a tensor that can take a result of this shape, dtype and device."""
    tensor(name, value, (dtype,), device)
    if value.shape != shape:
        raise wrong_shape(name, value, tuple(shape))
    writable(name, value)
