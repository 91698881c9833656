"""The functions behind `attn_implementation="llmkern"`.

They keep the contract of transformers' `sdpa`: the mask says everything, windows and images
included, and is None only for plain causal or full attention. (The contract of its flash attention
passes padding alone, and so loses whatever else a model adds to its mask.)
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import sdpa_mask

import llmkern
from llmkern.engines.transformers.layout import Layout, Packed, Padded, fit
from llmkern.runtime.errors import EngineError

NAME = "llmkern"

# Arguments of some models' layers that would change the result if they were ignored.
_UNSUPPORTED = {
    "position_bias": "add a bias to the scores",
    "indices": "attend to selected keys",
    "block_indices": "attend to selected blocks",
    "head_mask": "mask single heads",
}


@dataclass
class _Notes:
    """Kept on a mask of ours, so that all the layers that share it work out its layout once."""

    version: int  # torch counts a tensor's changes.
    real_queries: Tensor | None
    layout: Layout | None = None


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.inference_mode(False)  # Inference tensors don't count their changes.
def make_mask(
    *, q_length: int, q_offset: Any = 0, attention_mask: Tensor | None = None, **options: Any
) -> Tensor | None:
    mask: Any = sdpa_mask(
        q_length=q_length, q_offset=q_offset, attention_mask=attention_mask, **options
    )
    if mask is None:
        return None
    mask = mask.contiguous()  # Else `generate` would, and the copy would have no notes.
    real_queries = None
    if attention_mask is not None and attention_mask.shape[1] >= q_offset + q_length:
        real_queries = attention_mask[:, q_offset : q_offset + q_length]
    mask.llmkern_notes = _Notes(mask._version, real_queries)
    return mask  # type: ignore[no-any-return]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, dim), and returns (batch, length, heads, dim)."""
    for name, what in _UNSUPPORTED.items():
        if extras.get(name) is not None:
            raise _cannot(what, module)
    if dropout:
        raise _cannot("apply dropout, as in training mode,", module)
    if extras.get("output_attentions"):
        raise _cannot("return the attention weights", module)

    value_dim = value.shape[-1]
    if value_dim < query.shape[-1]:  # Latent attention has narrower values than keys.
        value = nn.functional.pad(value, (0, query.shape[-1] - value_dim))
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    sinks = extras.get("sinks") if s_aux is None else s_aux
    options: dict[str, Any] = {"softmax_scale": scaling, "softcap": softcap or 0.0, "sinks": sinks}

    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        out = _unmasked(q, k, v, extras, causal=causal, **options)
    elif isinstance(layout := _layout(attention_mask, q, k, module), Padded):
        out = llmkern.flash_attn_with_kvcache(
            q,
            k,
            v,
            cache_leftpad=layout.key_starts,
            cache_seqlens=layout.key_ends,
            window_size=layout.window,
            **options,
        )
    else:
        out = _packed(q, k, v, layout, **options)
    return out[..., :value_dim].contiguous(), None


def _unmasked(q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Any], **options: Any) -> Any:
    if extras.get("cu_seq_lens_q") is not None:  # The caller has packed several sequences.
        out = llmkern.flash_attn_varlen_func(
            q.flatten(0, 1),
            k.flatten(0, 1),
            v.flatten(0, 1),
            cu_seqlens_q=extras["cu_seq_lens_q"].to(q.device, torch.int32),
            cu_seqlens_k=extras["cu_seq_lens_k"].to(q.device, torch.int32),
            max_seqlen_q=q.shape[1],
            max_seqlen_k=k.shape[1],
            **options,
        )
        return out.view(q.shape)
    if options["causal"] and q.shape[1] > 1:
        # With no mask, more keys than queries are the empty end of a static cache.
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    return llmkern.flash_attn_func(q, k, v, **options)


def _packed(q: Tensor, k: Tensor, v: Tensor, layout: Packed, **options: Any) -> Tensor:
    out = q.new_zeros(q.shape)
    out[layout.queries] = llmkern.flash_attn_varlen_func(
        q[layout.queries],
        k[layout.keys],
        v[layout.keys],
        cu_seqlens_q=layout.query_starts,
        cu_seqlens_k=layout.key_starts,
        max_seqlen_q=q.shape[1],
        max_seqlen_k=k.shape[1],
        causal=layout.ranges is not None,
        window_size=layout.window,
        bidirectional_ranges=layout.ranges,
        **options,
    )
    return out


def _layout(mask: Tensor, q: Tensor, k: Tensor, module: nn.Module) -> Layout:
    notes = getattr(mask, "llmkern_notes", None)
    if notes is None or notes.version != mask._version:
        notes = _Notes(0, None)
    if notes.layout is None:
        allowed = _allowed(mask, module)[..., : k.shape[1]].expand(*q.shape[:2], k.shape[1])
        notes.layout = fit(allowed)
        if notes.layout is None and notes.real_queries is not None:
            # Padding on the right sees all before it, which fits no window of a ragged batch.
            notes.layout = fit(allowed, notes.real_queries)
    if notes.layout is None:
        raise _cannot(
            "apply a mask that is more than padding, packed sequences, causality, a window and "
            "bidirectional ranges",
            module,
        )
    return notes.layout


def _allowed(mask: Tensor, module: nn.Module) -> Tensor:
    """Which keys each query may see, as booleans (batch, queries, keys)."""
    if mask.ndim != 4 or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise _cannot(f"read a {mask.dtype} mask of shape {tuple(mask.shape)}", module)
    if mask.is_floating_point():
        if ((mask != 0) & ~(mask <= torch.finfo(mask.dtype).min)).any():
            raise _cannot("apply a mask that biases the scores", module)
        mask = mask == 0
    if mask.shape[1] > 1 and (mask != mask[:, :1]).any():
        raise _cannot("apply a mask that differs between heads", module)
    return mask[:, 0]


def _cannot(what: str, module: nn.Module) -> EngineError:
    return EngineError(
        f"llmkern cannot {what} in {type(module).__name__}.",
        fix='Use attn_implementation="eager" for this.',
    )
