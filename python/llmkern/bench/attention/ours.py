"""llmkern's attention, through the public function that an engine would call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import llmkern
from llmkern.bench.attention.batch import Batch, integers
from llmkern.bench.case import OURS, Call

PORTABLE = f"{OURS}/fa2"


def attend(batch: Batch, q: Tensor, k: Tensor, v: Tensor, backend: str | None = None) -> Call:
    device, longest = q.device, (max(batch.queries), max(batch.keys))
    options: dict[str, Any] = {
        "window_size": batch.window_size,
        "block_mask": batch.block_mask(device),
        "backend": backend,
    }
    varlen: Callable[..., Any] = partial(
        llmkern.flash_attn_varlen_func, causal=batch.causal, **options
    )
    if not batch.paged and batch.is_even:
        dense = partial(llmkern.flash_attn_func, causal=batch.causal, **options)
        return Call(dense, batch.padded(q, k, v), batch.unpadded)
    if not batch.paged:
        packed = partial(varlen, max_seqlen_q=longest[0], max_seqlen_k=longest[1])
        return Call(packed, (q, k, v, *batch.starts(device)))

    k_cache, v_cache, pages = batch.pages(k, v)
    table = pad_sequence(list(torch.split(pages, batch.page_counts)), batch_first=True)
    cached = q, k_cache, v_cache, table, integers(batch.keys, device)
    if batch.decodes:
        return Call(partial(llmkern.paged_attention, **options), cached)

    def mixed(q: Tensor, k: Tensor, v: Tensor, table: Tensor, keys: Tensor, at: Tensor) -> object:
        return varlen(q, k, v, at, None, *longest, block_table=table, seqused_k=keys)

    return Call(mixed, (*cached, batch.starts(device)[0]))
