"""Writing keys and values to a cache."""

import torch
from torch import Tensor

from llmkern._C import kernels
from llmkern.ops import checks, kv_layout
from llmkern.ops.calls import function, op
from llmkern.ops.kv_layout import FP8, PACKED, PAGED
from llmkern.ops.plan import Plan, Planner
from llmkern.ops.torch_path import kv_cache as torch_path

_NO_APPEND = None, None, None, None, None, None, None, 0, False, False


@function
def write_kv_cache(
    plan: Planner,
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
    are (pages, page size, KV heads, dim). A slot of -1 is skipped. An FP8 cache stores each value
    divided by its scale.
    """
    checks.floats("k", k, checks.HALF_DTYPES)
    dtype, device = k.dtype, k.device
    tokens, heads, dim = kv_layout.check_pair("k", k, "v", v, (dtype,), device, PACKED)
    shape = kv_layout.check_pair(
        "k_cache", k_cache, "v_cache", v_cache, (dtype, FP8), device, PAGED
    )
    if shape[2] != heads or shape[3] != dim:
        raise checks.wrong_shape("k_cache", k_cache, f"(pages, page size, {heads}, {dim})")
    checks.tensor("slot_mapping", slot_mapping, (torch.int64, torch.int32), device)
    if slot_mapping.ndim != 1 or slot_mapping.shape[0] > tokens:
        raise checks.wrong_shape("slot_mapping", slot_mapping, f"({tokens} or fewer,)")

    k_scale = kv_layout.scale(plan, "k_scale", k_scale, k_cache, 1)
    v_scale = kv_layout.scale(plan, "v_scale", v_scale, v_cache, 1)
    cache_write(plan, k, v, k_cache, v_cache, k_scale, v_scale, slot_mapping, *_NO_APPEND)


@op(mutates=("k_cache", "v_cache", "q_out"))
def cache_write(
    plan: Plan,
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
    if cos is None:  # One cache may serve as both, if it gets the same values twice.
        plan.permit((k_cache, v_cache), (k, v), (k_scale, v_scale))
    if block_table is not None:  # As in transformers, where the table keeps their pages apart.
        plan.permit((k_cache, v_cache), shift=k_cache.stride()[0] * k_cache.dtype.itemsize)
    tensors = k, v, k_cache, v_cache, k_scale, v_scale
    rest = q, q_out, cos, sin, cache_seqlen, interleaved, queries_advance
    if not kernels.serves(k):
        places = slot_mapping, cache_seqlens, cache_batch_idx, block_table
        plan.run(torch_path.cache_write, *tensors, *places, *rest)
        return

    if slot_mapping is not None and slot_mapping.dtype != torch.int64:
        slot_mapping = plan.copy(slot_mapping, torch.int64)
    indices = map(plan.contiguous, (slot_mapping, cache_seqlens, cache_batch_idx))
    table = kv_layout.dense_rows(plan, block_table)
    plan.launch("paged_attention", "cache_write", *tensors, *indices, table, *rest)
