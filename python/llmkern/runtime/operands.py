"""Tensors without their memory: all that the checks and the packet of a call depend on."""

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from operator import mul
from typing import Any

import torch

from .errors import ArgumentError

SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})


class Operand:
    """Stands for the `index`-th tensor of a call, and answers as it would about its layout."""

    __slots__ = "aligned", "device", "dtype", "index", "packed", "shape", "span", "strides"
    requires_grad = False

    def __init__(
        self,
        index: int,
        dtype: torch.dtype,
        shape: Iterable[int],
        strides: tuple[int, ...],
        device: torch.device,
        aligned: bool = True,  # Whether its address is a multiple of 16.
    ) -> None:
        self.index, self.dtype, self.device, self.aligned = index, dtype, device, aligned
        self.shape, self.strides = tuple(shape), strides
        last = sum(map(mul, self.shape, strides)) - sum(strides)
        self.span = 0 if 0 in self.shape else (last + 1) * dtype.itemsize  # In bytes.
        self.packed = b""  # Kept here by the first packet that holds it.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def numel(self) -> int:
        return prod(self.shape)

    def stride(self) -> tuple[int, ...]:
        return self.strides


# Alike tensors get the very same Operand, so it hashes by identity, which takes no time.
shared_operand = lru_cache(maxsize=1024)(Operand)


def describe(arguments: Iterable[Any]) -> tuple[list[Any], list[torch.Tensor], list[int]]:
    """The arguments with an Operand for each tensor, then the tensors, then their addresses."""
    described: list[Any] = []
    tensors: list[torch.Tensor] = []
    addresses = []
    for value in arguments:
        if type(value) in SCALARS:
            described.append(value)
        elif isinstance(value, torch.Tensor):
            address = value.data_ptr()
            if address < 1 << 32:  # A view of no memory has its offset for an address.
                _require_memory(value)
            operand = shared_operand(
                len(tensors),
                value.dtype,
                value.shape,
                value.stride(),
                value.device,
                not address % 16,
            )
            described.append(operand)
            tensors.append(value)
            addresses.append(address)
        else:
            described.append(tuple(value) if type(value) is list else value)
    return described, tensors, addresses


def _require_memory(tensor: torch.Tensor) -> None:
    if tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel():
        raise ArgumentError(
            f"The {tensor.dtype} {type(tensor).__name__} of shape {tuple(tensor.shape)} has no "
            "memory of its own: its address is null.",
            fix="Pass the tensor that holds the values, such as a DTensor's .to_local(), or a "
            "sharded or offloaded parameter once it is gathered.",
        )
