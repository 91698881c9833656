"""The attention op: from a checked problem to its kernels, or to the PyTorch path."""

from typing import Any

import torch
from torch import Tensor

from llmkern._C import kernels
from llmkern.ops.attention import backends, torch_path
from llmkern.ops.attention.problem import Problem
from llmkern.runtime.registry import register_op


@register_op(mutates=("out", "lse"), parameters=Problem)
def attention(*arguments: Any) -> None:
    problem = Problem._make(arguments)
    q, k, v, out = arguments[:4]
    if not kernels.serves(q):
        torch_path.attend(problem)
    elif _is_aligned(q) and _is_aligned(k) and _is_aligned(v) and _is_aligned(out):
        _launch(problem)
    else:
        copied = problem._replace(q=_aligned(q), k=_aligned(k), v=_aligned(v), out=_aligned(out))
        _launch(copied)
        if copied.out is not out:
            out.copy_(copied.out)


def choose(problem: Problem) -> backends.Choice:
    return backends.choose(problem, kernels.supports("fa3", problem.q.get_device()))


def _launch(problem: Problem) -> None:
    if problem.q.numel():
        choice = choose(problem)
        for kernel in choice.kernels:
            kernels.call(*backends.KERNELS[kernel], *problem[:-1], choice.short_queries)


def _is_aligned(tensor: Tensor) -> bool:
    """Whether every row is contiguous and begins on 16 bytes."""
    strides = tensor.stride()
    steps = strides[0] | strides[-3] | strides[-2]
    return strides[-1] == 1 and not (steps * tensor.itemsize | tensor.data_ptr()) % 16


def _aligned(tensor: Tensor) -> Tensor:
    return tensor if _is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)
