"""Dropout, a residual and a norm in one call. These are PyTorch's ops, and are not fused."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

__all__ = ["RMSNorm", "layer_norm_fn", "rms_norm_fn"]


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """The norm of dropout(x * rowscale) + dropout(x1) + residual, worked out in float32.

    Further results follow in this order: the same norm with `weight1`, the sum if `prenorm`, and
    on request which elements of x and of x1 were kept.
    """
    total, kept = _drop(x if rowscale is None else x.float() * rowscale[..., None], dropout_p)
    kept1 = None
    if x1 is not None:
        second, kept1 = _drop(x1, dropout_p)
        total = total + second
    if residual is not None:
        total = total + residual

    def norm(scale: Tensor, shift: Tensor | None) -> Tensor:
        scale = scale.float() + 1 if zero_centered_weight else scale.float()
        function = functional.rms_norm if is_rms_norm else functional.layer_norm
        normed = function(total, [x.shape[-1]], scale, eps=eps)
        return (normed if shift is None else normed + shift).to(out_dtype or x.dtype)

    results: list[Tensor | None] = [_into(out, norm(weight, bias))]
    if weight1 is not None:
        results.append(norm(weight1, bias1))
    if prenorm or residual_out is not None:
        own_dtype = torch.float32 if residual_in_fp32 else x.dtype
        stream = _into(residual_out, total.to(own_dtype if residual is None else residual.dtype))
        results += [stream] if prenorm else []
    if return_dropout_mask:
        results += kept, kept1
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """`layer_norm_fn`, without subtracting the mean."""
    return layer_norm_fn(
        *(x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm),
        *(residual_in_fp32, zero_centered_weight, True, return_dropout_mask, out_dtype),
        *(out, residual_out),
    )


def _drop(x: Tensor, chance: float) -> tuple[Tensor, Tensor | None]:
    """In float32, with the mask of what is kept if anything may not be."""
    return torch.native_dropout(x.float(), chance, True) if chance else (x.float(), None)


def _into(target: Tensor | None, result: Tensor) -> Tensor:
    return result if target is None else target.copy_(result.view_as(target)).view_as(result)


class RMSNorm(torch.nn.Module):
    bias: None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = torch.nn.Dropout(dropout_p) if dropout_p else None
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 0 if self.zero_centered_weight else 1)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        return rms_norm_fn(
            *(x, self.weight, self.bias, residual),
            eps=self.eps,
            dropout_p=self.drop.p if self.drop and self.training else 0.0,
            prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
            zero_centered_weight=self.zero_centered_weight,
        )
