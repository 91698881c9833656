"""The weights of attention in plain PyTorch, for its forward and backward passes.

It takes queries a few at a time, so that memory grows only linearly with length.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from llmkern.ops.attention.problem import Problem
from llmkern.ops.torch_path import dropout, indices
from llmkern.runtime.errors import ArgumentError

_SCORES_AT_ONCE = 1 << 21
_HIDDEN = -65504  # A bias this low counts as -inf, as in the kernels.


@dataclass(frozen=True)
class Sequence:
    index: int
    queries: int | slice  # Indexes q and out.
    page: int  # Unless the cache is paged, its keys are k[page, start : start + keys].
    start: int
    keys: int


@dataclass(frozen=True)
class Keys:
    """A sequence's, from the first that any query sees, in float32 or better."""

    indices: Tensor
    places: tuple[Tensor, Tensor]  # Pages and slots.
    k: Tensor  # (KV heads, keys, dim)
    v: Tensor


@dataclass(frozen=True)
class Strip:
    """A few queries and the keys that they see. The large tensors are (heads, queries, keys)."""

    rows: slice  # Of the sequence's queries.
    seen: slice  # Of its Keys.
    visible: Tensor
    weights: Tensor
    lse: Tensor  # (heads, queries)
    gains: Tensor | None  # What dropout multiplies the weights by.
    slopes: Tensor | float  # The logits' derivative by the products of queries and keys.

    @property
    def after_dropout(self) -> Tensor:
        return self.weights if self.gains is None else self.weights * self.gains


def sequences(problem: Problem) -> Iterator[Sequence]:
    """Those that have both queries and keys."""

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
        if end > start and problem.q.shape[-3]:
            yield Sequence(i, queries, page, start, end - start)


def keys_of(problem: Problem, sequence: Sequence) -> Keys:
    dtype = torch.promote_types(problem.q.dtype, torch.float32)
    begins, ends = _spans(problem, sequence, _positions(problem, sequence))
    first = int(begins[0])
    keys = torch.arange(first, max(int(ends[-1]), first), device=begins.device)
    places = _places(problem, sequence, keys)
    k = _gather(problem, sequence, problem.k, problem.k_scale, places, dtype)
    v = _gather(problem, sequence, problem.v, problem.v_scale, places, dtype)
    return Keys(keys, places, k, v)


def strips(problem: Problem, sequence: Sequence, keys: Keys) -> Iterator[Strip]:
    q = problem.q[sequence.queries]
    queries, heads, _ = q.shape
    tokens, positions = torch.arange(queries, device=q.device), _positions(problem, sequence)
    begins, ends = _spans(problem, sequence, positions)
    first = int(begins[0])

    step = max(_SCORES_AT_ONCE // (heads * max(len(keys.indices), 1)), 1)
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        seen = slice(int(begins[rows][0]) - first, max(int(ends[rows][-1]) - first, 0))
        if seen.start >= seen.stop:
            continue
        columns = keys.indices[seen]
        visible = (columns >= begins[rows, None]) & (columns < ends[rows, None])
        if problem.block_mask is not None:
            block_rows = torch.maximum(positions[rows], tokens[rows])
            visible = visible & _blocks(problem, sequence, block_rows, columns)

        logits, slopes = _logits(problem, q[rows].to(keys.k.dtype), keys.k[:, seen])
        if problem.alibi_slopes is not None:
            alibi = _of_sequence(problem.alibi_slopes, problem, sequence, heads)[:, None, None]
            logits -= alibi.to(logits.dtype) * (positions[rows, None] - columns).abs()
        if problem.attn_mask is not None:
            bias = _bias(problem, sequence, tokens[rows], columns)
            logits, visible = logits.add_(bias), visible & ~(bias <= _HIDDEN)
        weights, lse = _softmax(logits.masked_fill_(~visible, -inf), problem.sinks)

        gains = None
        if problem.dropout_seed is not None:
            streams = sequence.index * heads + torch.arange(heads, device=q.device)
            rate = problem.dropout_p
            kept = dropout.kept(problem.dropout_seed, rate, streams, tokens[rows], columns)
            gains = kept.to(weights.dtype) / (1 - rate)
        yield Strip(rows, seen, visible, weights, lse, gains, slopes)


def by_kv_head(rows: Tensor, kv_heads: int) -> Tensor:
    """(heads, queries, n) as (KV heads, the rows of its group, n)."""
    return rows.reshape(kv_heads, -1, rows.shape[-1])


def _positions(problem: Problem, sequence: Sequence) -> Tensor:
    queries = len(problem.q[sequence.queries])
    return torch.arange(sequence.keys - queries, sequence.keys, device=problem.q.device)


def _spans(problem: Problem, sequence: Sequence, positions: Tensor) -> tuple[Tensor, Tensor]:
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


def _places(problem: Problem, sequence: Sequence, keys: Tensor) -> tuple[Tensor, Tensor]:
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
    sequence: Sequence,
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


def _blocks(problem: Problem, sequence: Sequence, rows: Tensor, keys: Tensor) -> Tensor:
    """(heads, queries, keys): what the block mask lets through."""
    assert problem.block_mask is not None
    mask = problem.block_mask.expand(problem.batch, problem.q.shape[-2], -1, -1)[sequence.index]
    rows, columns = rows // problem.sparse_block_size, keys // problem.sparse_block_size
    return _entries("block_mask", mask, rows, columns)


def _bias(problem: Problem, sequence: Sequence, tokens: Tensor, keys: Tensor) -> Tensor:
    """What attn_mask adds to the logits."""
    assert problem.attn_mask is not None
    mask = problem.attn_mask[(None,) * (4 - problem.attn_mask.ndim)]
    mask = mask[sequence.index if len(mask) > 1 else 0]
    _, rows, columns = mask.shape
    bias = _entries("attn_mask", mask, tokens * (rows != 1), keys * (columns != 1))
    bias = torch.where(bias, 0.0, -inf) if bias.dtype == torch.bool else bias
    return bias.to(torch.promote_types(bias.dtype, torch.float32))


def _entries(name: str, mask: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    fix = "Make it for the longest sequence, and pass that length as max_seqlen_k."
    for axis, used, size in ("rows", rows, mask.shape[1]), ("columns", columns, mask.shape[2]):
        indices.require_within(f"The {axis} of {name} that are in use", used, 0, size - 1, fix)
    return mask[:, rows[:, None], columns]


def _logits(problem: Problem, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor | float]:
    """(heads, queries, keys), and their slopes."""
    queries, heads, _ = q.shape
    logits = (by_kv_head(q.transpose(0, 1), len(k)) @ k.mT).view(heads, queries, -1)
    logits *= problem.softmax_scale
    if not problem.softcap:
        return logits, problem.softmax_scale
    slopes = (1 - logits.div_(problem.softcap).tanh_().square()) * problem.softmax_scale
    return logits.mul_(problem.softcap), slopes


def _softmax(logits: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weights, in place, and the log-sum-exp. A row without keys has weights of 0."""
    peak = logits.amax(-1, keepdim=True).clamp(min=torch.finfo(logits.dtype).min)
    sink = torch.full_like(peak, -inf) if sinks is None else sinks[:, None, None].to(peak.dtype)
    peak = torch.maximum(peak, sink)
    total = logits.sub_(peak).exp_().sum(-1, keepdim=True) + (sink - peak).exp()
    return logits.div_(total.masked_fill(total == 0, 1)), (peak + total.log()).squeeze(-1)


def _of_sequence(values: Tensor, problem: Problem, sequence: Sequence, heads: int) -> Tensor:
    return values.expand(problem.batch, heads)[sequence.index]
