"""The attention op: from a checked problem to its kernels, or to the PyTorch path."""

from typing import Any

from torch import Tensor

from llmkern._C import kernels
from llmkern.ops import kv_layout
from llmkern.ops.attention.arguments import check_maxima
from llmkern.ops.attention.backends import BACKENDS, choose
from llmkern.ops.attention.problem import Problem
from llmkern.ops.calls import op
from llmkern.ops.plan import Plan
from llmkern.ops.torch_path import attention as torch_path

_INDICES = (
    "cu_seqlens_q",
    "cu_seqlens_k",
    "seqused_k",
    "cache_batch_idx",
    "cache_leftpad",
    "bidirectional_ranges",
)


@op(mutates=("out", "lse"), parameters=Problem)
def attention(plan: Plan, *arguments: Any) -> None:
    problem = Problem._make(arguments)
    check_maxima(problem)
    plan.permit((problem.out, problem.q))
    if not kernels.serves(problem.q):
        plan.run(torch_path.attend, *problem)
        return
    if 0 in problem.q.shape:
        return

    choice, (q, k, v, out, lse) = choose(problem), arguments[:5]
    q, k, v = _aligned(plan, q), _aligned(plan, k), _aligned(plan, v)
    result = target = out if _is_aligned(out) else plan.new(out)
    if q.ndim == 3 and problem.cu_seqlens_q is None:
        q, target, lse = _one_token(q, 1), _one_token(result, 1), lse and _one_token(lse, 2)
    table = kv_layout.dense_rows(plan, problem.block_table)
    indices = {name: plan.contiguous(getattr(problem, name)) for name in _INDICES}
    inputs = problem._replace(q=q, k=k, v=v, out=target, lse=lse, block_table=table, **indices)
    for name in choice.kernels:
        plan.launch(BACKENDS[name].family, name, *inputs[:-1], choice.short_queries)
    if result is not out:
        plan.run(Tensor.copy_, out, result)


def _is_aligned(operand: Any) -> Any:
    """Whether every row is contiguous and begins on 16 bytes."""
    strides = operand.strides
    steps = strides[0] | strides[-3] | strides[-2]
    return operand.is_aligned and strides[-1] == 1 and not steps * operand.dtype.itemsize % 16


def _aligned(plan: Plan, operand: Any) -> Any:
    return operand if _is_aligned(operand) else plan.copy(operand)


def _one_token(operand: Any, dim: int) -> Any:
    """With an axis of tokens at `dim`."""
    shape, strides = operand.shape, operand.strides
    return operand.view((*shape[:dim], 1, *shape[dim:]), (*strides[:dim], *strides[dim - 1 :]))
