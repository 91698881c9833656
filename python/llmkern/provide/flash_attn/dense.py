"""flash-attn's linear layers for one GPU, as PyTorch's own.

The options that only trade its kernels' speed for memory have no effect.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llmkern.provide.flash_attn import absent
from llmkern.runtime.errors import ArgumentError

__all__ = ["FusedDense", "FusedMLP", "fused_dense_func", "fused_mlp_func"]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_approx": partial(functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "sqrelu": lambda x: x.relu().square(),
}


def fused_dense_func(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    return_residual: bool = False,
    process_group: Any = None,
    sequence_parallel: bool = True,
) -> Any:
    absent.refuse(process_group=process_group)
    y = functional.linear(x, weight, bias)
    return (y, x) if return_residual else y


def fused_mlp_func(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    activation: str = "gelu_approx",
    save_pre_act: bool = True,
    return_residual: bool = False,
    checkpoint_lvl: int = 0,
    heuristic: int = 0,
    process_group: Any = None,
    sequence_parallel: bool = True,
) -> Any:
    absent.refuse(process_group=process_group)
    if activation not in _ACTIVATIONS:
        raise ArgumentError(f"activation must be in {list(_ACTIVATIONS)}, but is {activation!r}.")
    hidden = _ACTIVATIONS[activation](functional.linear(x, weight1, bias1))
    y = functional.linear(hidden, weight2, bias2)
    return (y, x) if return_residual else y


class FusedDense(torch.nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        return_residual: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.return_residual = return_residual

    def forward(self, x: Tensor, process_group: Any = None) -> Any:
        return fused_dense_func(x, self.weight, self.bias, self.return_residual, process_group)


class FusedMLP(torch.nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        bias1: bool = True,
        bias2: bool = True,
        activation: str = "gelu_approx",
        return_residual: bool = False,
        checkpoint_lvl: int = 0,
        heuristic: int | str = "auto",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        hidden = hidden_features or 4 * in_features
        self.fc1 = torch.nn.Linear(in_features, hidden, bias1, device, dtype)
        self.fc2 = torch.nn.Linear(hidden, out_features or in_features, bias2, device, dtype)
        self.activation, self.return_residual = activation, return_residual

    def forward(self, x: Tensor, process_group: Any = None) -> Any:
        return fused_mlp_func(
            *(x, self.fc1.weight, self.fc2.weight, self.fc1.bias, self.fc2.bias, self.activation),
            return_residual=self.return_residual,
            process_group=process_group,
        )
