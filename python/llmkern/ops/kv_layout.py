"""Checks of keys, values and their caches, for the ops that read and write them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from llmkern.ops import checks, limits
from llmkern.ops.plan import Plan, Planner
from llmkern.ops.symbols import Symbol
from llmkern.runtime.errors import ArgumentError

FP8 = torch.float8_e4m3fn

BATCHED = ("batch", "tokens", "heads", "dim")
PACKED = ("tokens", "heads", "dim")
PAGED = ("pages", "page size", "heads", "dim")


def check_pair(
    k_name: str,
    k: Tensor,
    v_name: str,
    v: Tensor,
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    axes: tuple[str, ...],
) -> torch.Size:
    """Require keys and values that are alike, and return their shape."""
    checks.tensor(k_name, k, dtypes, device)
    checks.tensor(v_name, v, (k.dtype,), device)
    shape = k.shape
    if len(shape) != len(axes):
        raise checks.wrong_shape(k_name, k, f"({', '.join(axes)})")
    if v.shape != shape:
        raise checks.wrong_shape(v_name, v, f"{tuple(shape)}, like {k_name}")
    return shape


def check_block_table(table: Tensor, batch: int, cache: Tensor) -> None:
    checks.tensor("block_table", table, (torch.int32,), cache.device)
    shape = table.shape
    if len(shape) != 2 or shape[0] != batch:
        raise checks.wrong_shape("block_table", table, f"({batch}, pages)")
    page_size = cache.shape[1]
    if not page_size or page_size % limits.PAGE_SIZE_MULTIPLE:
        raise ArgumentError(
            f"block_table needs a page size that is a multiple of {limits.PAGE_SIZE_MULTIPLE}, "
            f"but the cache's is {page_size}.",
            fix=f"Check that the cache is laid out as ({', '.join(PAGED)}).",
        )


def dense_rows(plan: Plan, table: Tensor | None) -> Tensor | None:
    """A block table as the kernels take it."""
    return table if table is None or table.stride()[1] == 1 else plan.copy(table)


def scale(plan: Planner, name: str, value: Any, cache: Tensor, batch: int) -> Any:
    """An FP8 cache's scale, as a tensor that broadcasts to (batch, KV heads)."""
    if value is None:
        return None
    if cache.dtype != FP8:
        raise ArgumentError(
            f"{name} is for keys and values of {FP8}, but they are {cache.dtype}.",
            fix=f"Leave {name} out.",
        )
    if isinstance(value, (float, int, Symbol)):
        filled = plan.new(cache, (), torch.float32)
        plan.run(Tensor.fill_, filled, value)
        return filled
    checks.broadcasts(name, value, (torch.float32,), cache.device, (batch, cache.shape[-2]))
    return value
