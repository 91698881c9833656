"""Attention in plain PyTorch, for tensors that are not on a GPU.

It takes queries a few at a time, so that memory grows only linearly with length.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor

from llmkern.ops.attention.problem import Problem
from llmkern.ops.torch_path import indices
from llmkern.runtime.errors import ArgumentError

_SCORES_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class _Sequence:
    index: int
    queries: int | slice  # Indexes q and out.
    page: int  # Unless the cache is paged, its keys are k[page, start : start + keys].
    start: int
    keys: int


def attend(*arguments: Any) -> None:
    problem = Problem._make(arguments)
    if problem.q.ndim == 3 and problem.cu_seqlens_q is None:  # One query for each sequence.
        total = None if problem.lse is None else problem.lse[..., None]
        problem = problem._replace(q=problem.q[:, None], out=problem.out[:, None], lse=total)
    result = torch.zeros_like(problem.out)  # Apart, since `out` may be q.
    lse = problem.q.new_full(problem.q.shape[:-1], -inf, dtype=torch.float32)
    if problem.sinks is not None:
        lse.copy_(problem.sinks)

    with torch.autocast(problem.q.device.type, enabled=False):
        for sequence in _sequences(problem):
            _attend_sequence(problem, sequence, result[sequence.queries], lse[sequence.queries])
    problem.out.copy_(result)
    if problem.lse is not None:
        problem.lse.copy_(lse.transpose(-1, -2))


def _sequences(problem: Problem) -> Iterator[_Sequence]:
    def listed(tensor: Tensor | None) -> list[int]:
        return [] if tensor is None else tensor.tolist()

    table = problem.block_table
    capacity = problem.k.shape[-3] * (1 if table is None else table.shape[1])
    query_starts = []
    if problem.cu_seqlens_q is not None:
        query_starts = indices.boundaries("cu_seqlens_q", problem.cu_seqlens_q, len(problem.q))
    key_starts, used = listed(problem.cu_seqlens_k), listed(problem.seqused_k)
    pages, padding = listed(problem.cache_batch_idx), listed(problem.cache_leftpad)

    for i in range(problem.batch):
        if query_starts and query_starts[i] == query_starts[i + 1]:
            continue
        page, start, room = pages[i] if pages else i, padding[i] if padding else 0, capacity
        end = problem.seqlen_k + (used[i] if used else 0)
        if key_starts:
            first, given = key_starts[i], key_starts[i + 1] - key_starts[i]
            page, start = 0, first if table is None else 0
            if first < 0 or given < 0 or start + given > capacity:
                raise ArgumentError(
                    f"cu_seqlens_k gives sequence {i} the keys from {first} to {first + given}, "
                    f"but there is room for {capacity}.",
                    fix="Pass the running sum of the sequences' lengths, beginning with 0.",
                )
            end, room = start + (end if used else given), start + given
        if (used and used[i] < 0 and end > 0) or not 0 <= start <= end <= room:
            raise ArgumentError(
                f"Sequence {i} has its keys from {start} to {end}, but there is room for {room}.",
                fix="Check its length (seq_lens, seqused_k or cache_seqlens) and any cache_leftpad "
                "against what its block table, cache or cu_seqlens_k holds.",
            )
        queries = slice(query_starts[i], query_starts[i + 1]) if query_starts else i
        yield _Sequence(i, queries, page, start, end - start)


def _attend_sequence(problem: Problem, sequence: _Sequence, out: Tensor, lse: Tensor) -> None:
    q = problem.q[sequence.queries]
    queries, heads, _ = q.shape
    if not queries or not sequence.keys:
        return
    dtype = torch.promote_types(q.dtype, torch.float32)
    tokens = torch.arange(queries, device=q.device)
    positions = tokens + sequence.keys - queries
    begins, ends = _spans(problem, sequence, positions)

    # (kv heads, keys, dim), from the first key that any query sees.
    first = int(begins[0])
    keys = torch.arange(first, max(int(ends[-1]), first), device=q.device)
    places = _places(problem, sequence, keys)
    k = _gather(problem, sequence, problem.k, problem.k_scale, places, dtype)
    v = _gather(problem, sequence, problem.v, problem.v_scale, places, dtype)
    # A weight of 0 would not hide these from the queries that don't see them.
    spoilt = None if v.isfinite().all() else (~v.isfinite()).to(dtype)

    step = max(_SCORES_AT_ONCE // (heads * max(len(keys), 1)), 1)
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        seen = slice(int(begins[rows][0]) - first, max(int(ends[rows][-1]) - first, 0))
        if seen.start >= seen.stop:
            continue
        visible = (keys[seen] >= begins[rows, None]) & (keys[seen] < ends[rows, None])
        if problem.block_mask is not None:
            block_rows = torch.maximum(positions[rows], tokens[rows])
            visible = visible & _blocks(problem, sequence, block_rows, keys[seen])

        distances = positions[rows, None] - keys[seen]
        logits = _logits(problem, sequence, q[rows].to(dtype), k[:, seen], distances)
        weights, totals = _softmax(logits.masked_fill_(~visible, -inf), problem.sinks)
        grouped = weights.reshape(len(v), -1, weights.shape[-1])
        weighted = grouped @ v[:, seen]
        if spoilt is not None:
            sees = visible.expand_as(weights).reshape(grouped.shape).to(dtype) @ spoilt[:, seen]
            weighted = weighted.where(sees > 0, grouped @ v[:, seen].nan_to_num(0, 0, 0))
        out[rows] = weighted.view(heads, -1, q.shape[-1]).transpose(0, 1)
        lse[rows] = totals.T


def _spans(problem: Problem, sequence: _Sequence, positions: Tensor) -> tuple[Tensor, Tensor]:
    """For each query, the first key that it sees and the one after its last."""
    left, right = (
        1 << 30 if bound < 0 else min(bound, 1 << 30)
        for bound in (problem.window_left, problem.window_right)
    )
    ends = positions + right + 1
    if problem.bidirectional_ranges is not None:
        for begin, end in problem.bidirectional_ranges[sequence.index].tolist():
            ends = torch.where((begin <= positions) & (positions < end), ends.clamp(min=end), ends)
    return (positions - left).clamp(min=0), ends.clamp(max=sequence.keys)


def _places(problem: Problem, sequence: _Sequence, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Each key's page and its slot there."""
    if problem.block_table is None:
        table, pages = "cache_batch_idx", torch.full_like(keys, sequence.page)
        slots = sequence.start + keys
    else:
        page_size = problem.k.shape[1]
        table, pages = "block_table", problem.block_table[sequence.index, keys // page_size]
        slots = keys % page_size
    indices.require_pages(table, pages, problem.k)
    return pages, slots


def _gather(
    problem: Problem,
    sequence: _Sequence,
    source: Tensor,
    scale: Tensor | None,
    places: tuple[Tensor, Tensor],
    dtype: torch.dtype,
) -> Tensor:
    source = source if source.ndim == 4 else source[None]
    raw = source.view(torch.uint8) if source.itemsize == 1 else source  # torch 2.6 can't index FP8.
    rows = raw[places].view(source.dtype).to(dtype)
    if scale is not None:
        rows *= _of_sequence(scale, problem, sequence, source.shape[2])[:, None]
    return rows.transpose(0, 1).contiguous()


def _blocks(problem: Problem, sequence: _Sequence, rows: Tensor, keys: Tensor) -> Tensor:
    """(heads, queries, keys): what the block mask lets through."""
    assert problem.block_mask is not None
    mask = problem.block_mask.expand(problem.batch, problem.q.shape[-2], -1, -1)[sequence.index]
    rows, columns = rows // problem.sparse_block_size, keys // problem.sparse_block_size
    for axis, blocks, size in ("rows", rows, mask.shape[1]), ("columns", columns, mask.shape[2]):
        fix = "Make it for the longest sequence, and pass that length as max_seqlen_k."
        indices.require_within(
            f"The {axis} of block_mask that are in use", blocks, 0, size - 1, fix
        )
    return mask[:, rows][:, :, columns]


def _logits(
    problem: Problem, sequence: _Sequence, q: Tensor, k: Tensor, distances: Tensor
) -> Tensor:
    """(heads, queries, keys)"""
    queries, heads, dim = q.shape
    logits = (q.transpose(0, 1).reshape(len(k), -1, dim) @ k.mT).view(heads, queries, -1)
    logits *= problem.softmax_scale
    if problem.softcap > 0:
        logits.div_(problem.softcap).tanh_().mul_(problem.softcap)
    if problem.alibi_slopes is not None:
        slopes = _of_sequence(problem.alibi_slopes, problem, sequence, heads)
        logits -= slopes[:, None, None].to(q.dtype) * distances.abs()
    return logits


def _softmax(logits: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weights, in place, and the log-sum-exp. A row without keys has weights of 0."""
    peak = logits.amax(-1, keepdim=True).clamp(min=torch.finfo(logits.dtype).min)
    sink = torch.full_like(peak, -inf) if sinks is None else sinks[:, None, None].to(peak.dtype)
    peak = torch.maximum(peak, sink)
    total = logits.sub_(peak).exp_().sum(-1, keepdim=True) + (sink - peak).exp()
    return logits.div_(total.masked_fill(total == 0, 1)), (peak + total.log()).squeeze(-1)


def _of_sequence(values: Tensor, problem: Problem, sequence: _Sequence, heads: int) -> Tensor:
    return values.expand(problem.batch, heads)[sequence.index]
