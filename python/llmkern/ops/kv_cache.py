"""Writing keys and values to a cache."""

import torch
from torch import Tensor

from llmkern._C import kernels
from llmkern.ops import checks, kv_layout
from llmkern.ops.kv_layout import FP8, PACKED, PAGED
from llmkern.ops.rotary import turn
from llmkern.runtime.registry import register_op

_NO_APPEND = None, None, None, None, None, None, None, 0, False, False


def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Store token i of k and v at slot_mapping[i], which is `page * page size + offset`.

    k and v are (tokens, KV heads, dim), and may have more tokens than there are slots. The caches
    are (pages, page size, KV heads, dim). A slot outside them, such as -1, is skipped. An FP8 cache
    stores each value divided by its scale.
    """
    checks.floats("k", k, checks.HALF_DTYPES)
    dtype, device = k.dtype, k.device
    tokens, heads, dim = kv_layout.check_pair("k", k, "v", v, (dtype,), device, PACKED)
    shape = kv_layout.check_pair(
        "k_cache", k_cache, "v_cache", v_cache, (dtype, FP8), device, PAGED
    )
    if shape[2] != heads or shape[3] != dim:
        raise checks.wrong_shape("k_cache", k_cache, f"(pages, page size, {heads}, {dim})")
    checks.writable("k_cache", k_cache)
    checks.writable("v_cache", v_cache)
    checks.tensor("slot_mapping", slot_mapping, (torch.int64, torch.int32), device)
    if slot_mapping.ndim != 1 or slot_mapping.shape[0] > tokens:
        raise checks.wrong_shape("slot_mapping", slot_mapping, f"({tokens} or fewer,)")

    k_scale = kv_layout.scale("k_scale", k_scale, k_cache, 1)
    v_scale = kv_layout.scale("v_scale", v_scale, v_cache, 1)
    slots = slot_mapping.long().contiguous()
    cache_write(k, v, k_cache, v_cache, k_scale, v_scale, slots, *_NO_APPEND)


@register_op(mutates=("k_cache", "v_cache", "q_out"))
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
    """Write to the slots given, or append. See `cache_write.cu` for the arguments."""
    if kernels.serves(k):
        kernels.call(
            *("paged_attention", "cache_write", k, v, k_cache, v_cache, k_scale, v_scale),
            *(slot_mapping, cache_seqlens, cache_batch_idx, block_table, q, q_out, cos, sin),
            *(cache_seqlen, interleaved, queries_advance),
        )
        return

    page_size = max(k_cache.shape[1], 1)
    if slot_mapping is not None:
        k, v = k[None, : len(slot_mapping)], v[None, : len(slot_mapping)]
        pages, offsets = slot_mapping[None] // page_size, slot_mapping[None] % page_size
    else:
        lengths = torch.full((len(k), 1), cache_seqlen, device=k.device)
        lengths = lengths if cache_seqlens is None else cache_seqlens[:, None].long()
        positions = lengths + torch.arange(k.shape[1], device=k.device)
        if q is not None and q_out is not None and cos is not None and sin is not None:
            steps = torch.arange(q.shape[1], device=q.device) * queries_advance
            q_out.copy_(turn(q, cos, sin, lengths + steps, interleaved))
            k = turn(k, cos, sin, positions, interleaved)
        if block_table is None:  # A cache that isn't paged has one page for each sequence.
            own = torch.arange(len(k), device=k.device)
            block_table = (own if cache_batch_idx is None else cache_batch_idx)[:, None]
        # Whatever has no page is sent to a last column of -1.
        width = block_table.shape[1]
        columns = (positions // page_size).masked_fill(lengths < 0, width).clamp(max=width)
        pages = torch.nn.functional.pad(block_table, (0, 1), value=-1).gather(1, columns)
        offsets = positions % page_size

    placed = (pages >= 0) & (pages < len(k_cache)) & (offsets < k_cache.shape[1])
    for new, cache, scale in (k, k_cache, k_scale), (v, v_cache, v_scale):
        if cache.dtype == FP8:
            divisor = 1 if scale is None else scale.expand(len(new), new.shape[2])[:, None, :, None]
            new = (new.float() / divisor).clamp(torch.finfo(FP8).min, torch.finfo(FP8).max)
        cache[pages[placed], offsets[placed]] = new[placed].to(cache.dtype)
