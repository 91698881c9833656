"""Dropout's mask, bit for bit as `Dropout` in csrc/attention/extras.cuh draws it."""

import struct

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_STREAM_STEP = 0xBB67AE85


def kept(seed: Tensor, rate: float, streams: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """(streams, queries, keys). A stream is sequence * heads + head, and the others are indices."""
    queries, streams = queries[:, None], streams[:, None, None]
    counter = (seed >> 32) + (queries & ~8) & _WORD, keys & ~8
    first, second = philox(*counter, seed + streams * _STREAM_STEP & _WORD)
    word = torch.where(queries & 8 > 0, second, first)
    draws = torch.where(keys & 8 > 0, word & 0xFFFF, word >> 16)
    (single,) = struct.unpack("f", struct.pack("f", rate))  # The kernels get a float32.
    return draws >= min(int(single * 65536), 65535)


def philox(first: Tensor, second: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Philox-2x32-10, on words that are held in int64."""
    for _ in range(10):
        product = first * 0xD256D193  # It may wrap around, which keeps the bits.
        first, second = (product >> 32 & _WORD) ^ key ^ second, product & _WORD
        key = key + 0x9E3779B9 & _WORD
    return first, second
