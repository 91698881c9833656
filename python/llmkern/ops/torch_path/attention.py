"""Attention and its gradients in plain PyTorch, for tensors that are not on a GPU."""

from math import inf
from typing import Any

import torch
from torch import Tensor

from llmkern.ops.attention.problem import Gradients, Problem
from llmkern.ops.torch_path.weights import Sequence, by_kv_head, keys_of, sequences, strips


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
        for sequence in sequences(problem):
            _attend_sequence(problem, sequence, result[sequence.queries], lse[sequence.queries])
    problem.out.copy_(result)
    if problem.lse is not None:
        problem.lse.copy_(lse.transpose(-1, -2))


def _attend_sequence(problem: Problem, sequence: Sequence, out: Tensor, lse: Tensor) -> None:
    keys, (_, heads, dim) = keys_of(problem, sequence), out.shape
    v = keys.v
    # A weight of 0 would not hide these from the queries that don't see them.
    spoilt = None if v.isfinite().all() else (~v.isfinite()).to(v.dtype)
    for strip in strips(problem, sequence, keys):
        weights, seen = by_kv_head(strip.after_dropout, len(v)), strip.seen
        weighted = weights @ v[:, seen]
        if spoilt is not None:
            visible = by_kv_head(strip.visible.expand_as(strip.weights), len(v))
            sees = visible.to(v.dtype) @ spoilt[:, seen]
            weighted = weighted.where(sees > 0, weights @ v[:, seen].nan_to_num(0, 0, 0))
        out[strip.rows] = weighted.view(heads, -1, dim).transpose(0, 1)
        lse[strip.rows] = strip.lse.T


def differentiate(*arguments: Any) -> None:
    split = len(Problem._fields)
    problem, gradients = Problem._make(arguments[:split]), Gradients._make(arguments[split:])
    for result in gradients.dq, gradients.dk, gradients.dv:
        result.zero_()
    with torch.autocast(problem.q.device.type, enabled=False):
        for sequence in sequences(problem):
            _differentiate_sequence(problem, gradients, sequence)


def _differentiate_sequence(problem: Problem, gradients: Gradients, sequence: Sequence) -> None:
    keys = keys_of(problem, sequence)
    dk, dv, kv_heads = torch.zeros_like(keys.k), torch.zeros_like(keys.v), len(keys.k)
    for strip in strips(problem, sequence, keys):
        q, dout, dq = (
            each[sequence.queries][strip.rows].transpose(0, 1)
            for each in (problem.q, gradients.dout, gradients.dq)
        )
        q, dout = by_kv_head(q.to(dk.dtype), kv_heads), by_kv_head(dout.to(dk.dtype), kv_heads)
        dv[:, strip.seen] += by_kv_head(strip.after_dropout, kv_heads).mT @ dout

        dweights = (dout @ keys.v[:, strip.seen].mT).view_as(strip.weights)
        if strip.gains is not None:
            dweights *= strip.gains
        deltas = (strip.weights * dweights).sum(-1)
        if gradients.dlse is not None:
            deltas -= gradients.dlse.mT[sequence.queries][strip.rows].T
        dscores = dweights.sub_(deltas[..., None]).mul_(strip.weights).mul_(strip.slopes)
        dscores = by_kv_head(dscores, kv_heads)
        dq.copy_((dscores @ keys.k[:, strip.seen]).view_as(dq))
        dk[:, strip.seen] += dscores.mT @ q

    for target, result in (gradients.dk, dk), (gradients.dv, dv):
        target = target if target.ndim == 4 else target[None]
        target[keys.places] = result.transpose(0, 1).to(target.dtype)


@torch.no_grad()
def signed_weights(result: Tensor, *arguments: Any) -> None:
    """Each weight over the largest of its row, and negative where it is dropped."""
    problem = Problem._make(arguments)
    result.zero_()
    with torch.autocast(problem.q.device.type, enabled=False):
        for sequence in sequences(problem):
            keys = keys_of(problem, sequence)
            for strip in strips(problem, sequence, keys):
                assert strip.gains is not None
                sizes = (strip.weights / strip.weights.amax(-1, keepdim=True)).nan_to_num(0)
                # The sign of a weight that rounds to 0 must show too.
                least = torch.finfo(result.dtype).tiny * torch.finfo(result.dtype).eps
                signed = sizes.where(strip.gains > 0, -sizes.clamp(min=least)) * strip.visible
                first = int(keys.indices[strip.seen.start])
                part = result[sequence.index, :, strip.rows, first:]
                rows, columns = map(min, part.shape[1:], signed.shape[1:])
                part[:, :rows, :columns] = signed[:, :rows, :columns]
