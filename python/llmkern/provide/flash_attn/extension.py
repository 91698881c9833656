"""The functions of flash-attn's compiled module, which xformers takes when it finds flash-attn."""

from typing import Any

import torch
from torch import Tensor

from llmkern.provide.flash_attn import absent, passes


def fwd(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, slopes: Any, *rest: Any) -> Any:
    dropout_p, scale, causal, left, right, softcap, return_mask, generator = rest
    absent.refuse(out=out, generator=generator)
    options = dropout_p, scale, causal, left, right, softcap, slopes, return_mask
    return passes._flash_attn_forward(q, k, v, *options)


def varlen_fwd(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, *rest: Any) -> Any:
    cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, slopes = rest[:6]
    max_q, max_k, dropout_p, scale, _, causal, left, right, softcap = rest[6:15]
    return_mask, generator = rest[15:]
    absent.refuse(out=out, generator=generator)
    options = dropout_p, scale, causal, left, right, softcap, slopes, return_mask
    lengths, cache = (cu_seqlens_q, cu_seqlens_k, max_q, max_k), (block_table, leftpad_k, seqused_k)
    return passes._flash_attn_varlen_forward(q, k, v, *lengths, *options, *cache)


def bwd(*arguments: Any) -> Any:
    tensors = _with_targets(arguments[:9])
    slopes, *options, deterministic, generator, state = arguments[9:]
    absent.refuse(generator=generator)
    rest: Any = *tensors, *options, slopes, deterministic, state
    return *tensors[6:], passes._flash_attn_backward(*rest)


def varlen_bwd(*arguments: Any) -> Any:
    tensors = _with_targets(arguments[:9])
    cu_seqlens_q, cu_seqlens_k, slopes, max_q, max_k, dropout_p, scale, _ = arguments[9:17]
    *mask, deterministic, generator, state = arguments[17:]
    absent.refuse(generator=generator)
    lengths = cu_seqlens_q, cu_seqlens_k, max_q, max_k
    rest: Any = *tensors, *lengths, dropout_p, scale, *mask, slopes, deterministic, state
    return *tensors[6:], passes._flash_attn_varlen_backward(*rest)


def _with_targets(tensors: tuple[Any, ...]) -> list[Tensor]:
    """dout, q, k, v, out, the log-sum-exp, and dq, dk and dv, which are made if they are None."""
    pairs = zip(tensors[6:], tensors[1:4], strict=True)
    return [*tensors[:6], *(torch.empty_like(like) if x is None else x for x, like in pairs)]
