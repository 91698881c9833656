"""The PyTorch path of writing to a cache. Nothing is written unless every token has a place."""

import torch
from torch import Tensor

from llmkern.ops.torch_path import indices
from llmkern.ops.torch_path.quantize import to_fp8
from llmkern.ops.torch_path.rotary import turn


def cache_write(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    slot_mapping: Tensor | None,
    cache_seqlens: Tensor | None,
    cache_batch_idx: Tensor | None,
    block_table: Tensor | None,
    q: Tensor | None,
    q_out: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    cache_seqlen: int,
    interleaved: bool,
    queries_advance: bool,
) -> None:
    page_size, batch = k_cache.shape[1], len(k) if slot_mapping is None else 1
    if slot_mapping is not None:
        last = len(k_cache) * page_size - 1
        indices.require_within(
            "The entries of slot_mapping", slot_mapping, -1, last, "Pad with -1."
        )
        tokens = (slot_mapping >= 0).nonzero().T
        k, v, slots = k[tokens], v[tokens], slot_mapping[tokens]
        rows, pages = tokens.new_zeros(1), slots // page_size
    else:
        lengths = torch.full((len(k),), cache_seqlen, device=k.device)
        lengths = lengths if cache_seqlens is None else cache_seqlens.long()
        rows = (lengths != -k.shape[1]).nonzero()[:, 0]  # The others stay empty: they are padding.
        k, v, lengths = k[rows], v[rows], lengths[rows, None]
        room = page_size * (1 if block_table is None else block_table.shape[1]) - k.shape[1]
        what = f"To append {k.shape[1]} keys, the entries of cache_seqlens"
        indices.require_within(what, lengths, 0, room, "Give full sequences a larger cache.")
        slots = lengths + torch.arange(k.shape[1], device=k.device)
        if block_table is not None:
            pages = block_table[rows].gather(1, slots // page_size)
        else:  # A cache that isn't paged has one page for each sequence.
            own = rows if cache_batch_idx is None else cache_batch_idx[rows]
            pages = own[:, None].expand_as(slots)
        table = "cache_batch_idx" if block_table is None else "block_table"
        indices.require_pages(table, pages, k_cache)
        if q is not None and q_out is not None and cos is not None and sin is not None:
            steps = torch.arange(q.shape[1], device=q.device) * queries_advance
            q_out.copy_(q)[rows] = turn(q[rows], cos, sin, lengths + steps, interleaved).to(q.dtype)
            k = turn(k, cos, sin, slots, interleaved)

    for new, cache, scale in (k, k_cache, k_scale), (v, v_cache, v_scale):
        if cache.dtype == torch.float8_e4m3fn:
            divisor = 1 if scale is None else scale.expand(batch, new.shape[2])[rows, None, :, None]
            new = to_fp8(new.float() / divisor, new)
        cache[pages, slots % page_size] = new.to(cache.dtype)
