"""Rotary position embedding."""

import torch
from torch import Tensor

from llmkern._C import kernels
from llmkern.ops import checks
from llmkern.runtime.errors import ArgumentError
from llmkern.runtime.registry import register_op

_DTYPES = (*checks.HALF_DTYPES, torch.float32)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turn the first `2 * cos.shape[1]` features of each head by its token's position.

    x is (batch, tokens, heads, dim), or with `cu_seqlens` (tokens, heads, dim). cos and sin are
    (positions, pairs). A pair is two neighbours if `interleaved`, and otherwise one feature from
    each half. A token's position is its index in its sequence plus `seqlen_offsets`, which is one
    number or one for each sequence.
    """
    checks.floats("x", x, _DTYPES)
    shape, device = x.shape, x.device
    if cu_seqlens is None:
        if len(shape) != 4:
            raise checks.wrong_shape("x", x, "(batch, tokens, heads, dim)")
        batch, longest = shape[0], shape[1]
    else:
        if len(shape) != 3:
            raise checks.wrong_shape("x", x, "(tokens, heads, dim), since cu_seqlens is given")
        cu_seqlens = checks.boundaries("cu_seqlens", cu_seqlens, device)
        batch = cu_seqlens.shape[0] - 1
        longest = 0 if max_seqlen is None else checks.count("max_seqlen", max_seqlen)

    if isinstance(seqlen_offsets, Tensor):
        checks.tensor("seqlen_offsets", seqlen_offsets, (torch.int32, torch.int64), device)
        offsets, offset = checks.indices("seqlen_offsets", seqlen_offsets.int(), batch, device), 0
    else:
        offsets, offset = None, checks.count("seqlen_offsets", seqlen_offsets)
    check_tables("cos", cos, "sin", sin, x, longest + offset)

    if inplace:
        checks.writable("x", x)
    out = x if inplace else torch.empty_like(x, memory_format=torch.contiguous_format)
    _rotary(out, None if inplace else x, cos, sin, offsets, cu_seqlens, offset, bool(interleaved))
    return out


def check_tables(
    cos_name: str, cos: Tensor | None, sin_name: str, sin: Tensor | None, x: Tensor, positions: int
) -> None:
    """Require tables that can turn x's heads, at so many positions."""
    if cos is None or sin is None:
        raise ArgumentError(f"{cos_name} and {sin_name} must both be given.")
    device = x.device
    checks.floats(cos_name, cos, _DTYPES, device)
    checks.tensor(sin_name, sin, (cos.dtype,), device)
    shape = cos.shape
    if len(shape) != 2 or shape[0] < positions or 2 * shape[1] > x.shape[-1]:
        wanted = f"({positions} or more positions, {x.shape[-1] // 2} or fewer pairs)"
        raise checks.wrong_shape(cos_name, cos, wanted)
    if sin.shape != shape:
        raise checks.wrong_shape(sin_name, sin, f"{tuple(shape)}, like {cos_name}")


@register_op(mutates=("out",))
def _rotary(
    out: Tensor,
    x: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    offsets: Tensor | None,
    cu_seqlens: Tensor | None,
    offset: int,
    interleaved: bool,
) -> None:
    if kernels.serves(out):
        kernels.call("rotary", "rotary", out, x, cos, sin, offsets, cu_seqlens, offset, interleaved)
        return

    tokens = torch.arange(out.shape[-3], device=out.device)
    batch = len(out) if cu_seqlens is None else len(cu_seqlens) - 1
    starts = tokens.new_full((batch,), offset) + (0 if offsets is None else offsets)
    if cu_seqlens is None:
        positions = starts[:, None] + tokens
    else:
        sequences = torch.searchsorted(cu_seqlens.long(), tokens, right=True) - 1
        inside = (sequences >= 0) & (sequences < batch)
        positions = torch.full_like(tokens, -1)
        positions[inside] = tokens[inside] + (starts - cu_seqlens[:-1])[sequences[inside]]
    out.copy_(turn(out if x is None else x, cos, sin, positions, interleaved))


def turn(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """The PyTorch path, in float32 or better. A position outside the tables turns nothing."""
    pairs = cos.shape[1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    result = x.to(torch.promote_types(x.dtype, torch.float32), copy=True)

    known = (positions >= 0) & (positions < len(cos))
    rows = result[known]
    c, s = (table[positions[known], None].to(result.dtype) for table in (cos, sin))
    a, b = rows[..., first], rows[..., second]
    rows[..., first], rows[..., second] = a * c - b * s, a * s + b * c
    result[known] = rows
    return result
