"""Block masks of known models."""

import torch
from torch import Tensor

from llmkern.runtime.errors import ArgumentError


def local_strided_block_mask(
    heads: int,
    max_seqlen: int,
    *,
    block_size: int = 64,
    local_blocks: int = 16,
    vertical_stride: int = 8,
    same_for_all_heads: bool = False,
    device: torch.device | str | None = None,
) -> Tensor:
    """Phi-3-small's pattern, as (heads, blocks, blocks). The defaults are that model's.

    A block of queries sees the `local_blocks` blocks up to its own, and before those every
    `vertical_stride`-th, in a phase that differs from head to head. Pass it with `causal=True`.
    """
    sizes = {
        "heads": heads,
        "max_seqlen": max_seqlen,
        "block_size": block_size,
        "local_blocks": local_blocks,
        "vertical_stride": vertical_stride,
    }
    for name, size in sizes.items():
        if size < 1:
            raise ArgumentError(f"{name} must be at least 1, but is {size}.")

    keys = torch.arange(-(-max_seqlen // block_size), device=device)
    behind = keys[:, None] - keys
    step = 0 if same_for_all_heads else max(vertical_stride // heads, 1)
    phases = torch.arange(heads, device=device)[:, None, None] * step
    return (behind >= 0) & ((behind < local_blocks) | ((keys + phases + 1) % vertical_stride == 0))
