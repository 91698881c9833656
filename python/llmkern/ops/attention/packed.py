"""flash-attn 2's functions for keys and values, or all three operands, stacked in one tensor.

Each takes the further arguments of `flash_attn_func` or `flash_attn_varlen_func`.
"""

from typing import Any

from torch import Tensor

from llmkern.ops import checks
from llmkern.ops.attention.arguments import Window
from llmkern.ops.attention.flash import flash_attn_func, flash_attn_varlen_func
from llmkern.runtime.errors import ArgumentError


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **options: Any,
) -> Any:
    """`flash_attn_func` for qkv of (batch, tokens, 3, heads, dim)."""
    q, k, v = _unpack("qkv", qkv, "batch", "tokens")
    common = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *common, return_attn_probs, **options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **options: Any,
) -> Any:
    """`flash_attn_func` for kv of (batch, keys, 2, KV heads, dim)."""
    k, v = _unpack("kv", kv, "batch", "tokens")
    common = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *common, return_attn_probs, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: Tensor | int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **options: Any,
) -> Any:
    """`flash_attn_varlen_func` for qkv of (tokens, 3, heads, dim)."""
    q, k, v = _unpack("qkv", qkv, "tokens")
    common = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        *common,
        return_attn_probs,
        **options,
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Tensor | int,
    max_seqlen_k: Tensor | int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **options: Any,
) -> Any:
    """`flash_attn_varlen_func` for kv of (keys, 2, KV heads, dim)."""
    k, v = _unpack("kv", kv, "tokens")
    common = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        *common,
        return_attn_probs,
        **options,
    )


def _unpack(name: str, packed: Tensor, *leading: str) -> tuple[Tensor, ...]:
    """A view for each letter of `name`."""
    if not isinstance(packed, Tensor):
        raise ArgumentError(f"{name} must be a tensor, but is {type(packed).__name__}.")
    if packed.ndim != len(leading) + 3 or packed.shape[-3] != len(name):
        raise checks.wrong_shape(name, packed, f"({', '.join(leading)}, {len(name)}, heads, dim)")
    return packed.unbind(-3)
