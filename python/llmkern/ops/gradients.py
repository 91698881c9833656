"""Calls that want a gradient which does not exist.

They succeed, since models are often run with gradients left on, and the backward pass raises.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

_Planner = TypeVar("_Planner", bound=Callable[..., Any])


def wanted_by(*values: Any) -> list[Tensor]:
    """Those that autograd will ask a gradient for. A plan's operands never are."""
    if not torch.is_grad_enabled():
        return []
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]


def refuse(message: str, result: Any, sources: list[Tensor]) -> Any:
    """`result`, or each in a tuple, such that a backward pass from it to `sources` raises."""
    if not sources or result is None:
        return result
    if isinstance(result, tuple):
        return tuple(refuse(message, each, sources) for each in result)
    return _Refusal.apply(message, result, *sources)  # type: ignore[no-untyped-call]


def without_gradient(message: str) -> Callable[[_Planner], _Planner]:
    """For the planner of a function that has no gradient at all."""

    def decorate(planner: _Planner) -> _Planner:
        @wraps(planner)
        def call(*args: Any, **kwargs: Any) -> Any:
            sources = wanted_by(*args, *kwargs.values())
            with torch.no_grad():
                result = planner(*args, **kwargs)
            return refuse(message, result, sources)

        return cast(_Planner, call)

    return decorate


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.message = message
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(ctx.message)
