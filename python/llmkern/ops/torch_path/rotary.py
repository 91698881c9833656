"""The PyTorch path of `apply_rotary_emb`."""

import torch
from torch import Tensor

from llmkern.ops.torch_path import indices


def rotary(
    out: Tensor,
    source: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    offsets: Tensor | None,
    cu_seqlens: Tensor | None,
    offset: int,
    interleaved: bool,
    backwards: bool,
) -> None:
    x = out if source is None else source
    batch = len(out) if cu_seqlens is None else len(cu_seqlens) - 1
    starts = torch.full((batch,), offset, device=x.device) + (0 if offsets is None else offsets)
    if cu_seqlens is None:
        positions = starts[:, None] + torch.arange(x.shape[1], device=x.device)
        out.copy_(turn(x, cos, sin, positions, interleaved, backwards))
        return

    bounds = indices.boundaries("cu_seqlens", cu_seqlens, len(x))
    tokens = torch.arange(bounds[0], bounds[-1], device=x.device)
    positions = tokens + (starts - cu_seqlens[:-1]).repeat_interleave(cu_seqlens.diff())
    turned = turn(x[tokens], cos, sin, positions, interleaved, backwards)
    out.copy_(x)[bounds[0] : bounds[-1]] = turned


def turn(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    interleaved: bool,
    backwards: bool = False,
) -> Tensor:
    """In float32 or better. `positions` has one for each token of x."""
    fix = "Make the tables cos and sin for the longest sequence."
    indices.require_within("Rotary positions", positions, 0, len(cos) - 1, fix)
    pairs = cos.shape[1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    result = x.to(torch.promote_types(x.dtype, torch.float32), copy=True)

    c, s = (table[positions].unsqueeze(-2).to(result.dtype) for table in (cos, sin))
    s = -s if backwards else s
    a, b = result[..., first], result[..., second]
    result[..., first], result[..., second] = a * c - b * s, a * s + b * c
    return result
