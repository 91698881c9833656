"""FlashAttention 3's functions. llmkern chooses the kernel, so they need no Hopper.

`pack_gqa`, `sm_margin` and `scheduler_metadata` only tune FA3's own kernel, and have no effect.
"""

from typing import Any

from torch import Tensor

from llmkern.ops import checks, kv_layout
from llmkern.ops.attention import cached, flash
from llmkern.ops.attention.arguments import Window
from llmkern.provide.flash_attn import absent

__all__ = [
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """The output, and with `return_attn_probs` the log-sum-exp too."""
    absent.refuse(qv=qv, q_descale=q_descale, attention_chunk=attention_chunk or None)
    return flash.flash_attn_func(
        q,
        k,
        v,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        deterministic=deterministic,
        return_softmax_lse=return_attn_probs,
        num_splits=num_splits,
        k_scale=k_descale,
        v_scale=v_descale,
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """With `num_heads_q`, q, k and v may lie along one axis of heads."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.ndim == 4 and num_heads_q and (rest := qkv.shape[2] - num_heads_q) > 0 == rest % 2:
        q, k, v = qkv.split_with_sizes((num_heads_q, rest // 2, rest // 2), 2)
    else:
        wanted = (
            "(batch, tokens, 3, heads, dim) or (batch, tokens, num_heads_q + 2 * KV heads, dim)"
        )
        raise checks.wrong_shape("qkv", qkv, wanted)
    options = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size
    return flash_attn_func(
        q,
        k,
        v,
        *options,
        attention_chunk,
        softcap,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Tensor | int,
    max_seqlen_k: Tensor | int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Like `flash_attn_func`, for sequences packed end to end."""
    absent.refuse(
        seqused_q=seqused_q, qv=qv, q_descale=q_descale, attention_chunk=attention_chunk or None
    )
    return flash.flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        deterministic=deterministic,
        seqused_k=seqused_k,
        return_softmax_lse=return_attn_probs,
        num_splits=num_splits,
        k_scale=k_descale,
        v_scale=v_descale,
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """See `llmkern.flash_attn_with_kvcache`. With `cu_seqlens_q`, it only reads, and only pages."""
    absent.refuse(qv=qv, q_descale=q_descale, attention_chunk=attention_chunk or None)
    absent.refuse(rotary_seqlens=rotary_seqlens)
    options: dict[str, Any] = {
        "block_table": page_table,
        "softmax_scale": softmax_scale,
        "causal": causal,
        "window_size": window_size,
        "softcap": softcap,
        "num_splits": num_splits,
        "return_softmax_lse": return_softmax_lse,
        "k_scale": k_descale,
        "v_scale": v_descale,
    }
    if cu_seqlens_q is None:
        if k is not None:  # Without new keys, engines pass their lengths all the same.
            absent.refuse(cu_seqlens_k_new=cu_seqlens_k_new)
        new = k, v, rotary_cos, rotary_sin
        places = cache_seqlens, cache_batch_idx, cache_leftpad
        return cached.flash_attn_with_kvcache(
            q, k_cache, v_cache, *new, *places, rotary_interleaved=rotary_interleaved, **options
        )

    absent.refuse(k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    absent.refuse(cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad)
    absent.refuse(cu_seqlens_q=cu_seqlens_q if page_table is None else None)
    assert page_table is not None
    batch = checks.boundaries("cu_seqlens_q", cu_seqlens_q, q.device)
    kv_layout.check_block_table(page_table, batch, k_cache)
    capacity = page_table.shape[1] * k_cache.shape[1]
    if not isinstance(cache_seqlens, Tensor):
        length = capacity if cache_seqlens is None else cache_seqlens
        cache_seqlens = cu_seqlens_q.new_full((batch,), length)
    longest = len(q) if max_seqlen_q is None else max_seqlen_q, capacity
    return flash.flash_attn_varlen_func(
        q, k_cache, v_cache, cu_seqlens_q, None, *longest, seqused_k=cache_seqlens, **options
    )
