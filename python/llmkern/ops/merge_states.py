"""Joining the attention over two sets of keys."""

from math import inf

import torch
from torch import Tensor

from llmkern._C import kernels
from llmkern.ops import checks
from llmkern.runtime.registry import register_op


def merge_attn_states(
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp over both sets of keys, from those over each.

    They are laid out as the attention functions return them: (tokens, heads, dim) with (heads,
    tokens), or the same behind a batch axis. A side whose log-sum-exp is infinite has no keys.
    `out` may be either output.
    """
    checks.floats("prefix_output", prefix_output, (*checks.HALF_DTYPES, torch.float32))
    shape, dtype, device = prefix_output.shape, prefix_output.dtype, prefix_output.device
    if len(shape) not in (3, 4):
        raise checks.wrong_shape("prefix_output", prefix_output, "([batch,] tokens, heads, dim)")
    lse_shape = (*shape[:-3], shape[-2], shape[-3])
    for name, value, its_dtype, its_shape in (
        ("suffix_output", suffix_output, dtype, shape),
        ("prefix_lse", prefix_lse, torch.float32, lse_shape),
        ("suffix_lse", suffix_lse, torch.float32, lse_shape),
    ):
        checks.tensor(name, value, (its_dtype,), device)
        if value.shape != its_shape:
            raise checks.wrong_shape(name, value, tuple(its_shape))

    if out is None:
        out = torch.empty_like(prefix_output, memory_format=torch.contiguous_format)
    else:
        checks.output("out", out, shape, dtype, device)
    lse = torch.empty_like(prefix_lse, memory_format=torch.contiguous_format)
    _merge_states(out, lse, prefix_output, prefix_lse, suffix_output, suffix_lse)
    return out, lse


@register_op(mutates=("out", "lse"))
def _merge_states(
    out: Tensor, lse: Tensor, prefix: Tensor, prefix_lse: Tensor, suffix: Tensor, suffix_lse: Tensor
) -> None:
    if kernels.serves(out):
        kernels.call(
            "paged_attention", "merge_states", out, lse, prefix, prefix_lse, suffix, suffix_lse
        )
        return

    dtype = torch.promote_types(out.dtype, torch.float32)
    sides = torch.stack((prefix_lse, suffix_lse)).to(dtype)
    empty = sides.isinf()
    sides = sides.masked_fill(empty, -inf)
    terms = torch.stack((prefix, suffix)).to(dtype) * sides.softmax(0).mT[..., None]
    out.copy_(terms.masked_fill(empty.mT[..., None], 0).sum(0))
    lse.copy_(sides.logsumexp(0))
