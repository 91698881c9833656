"""flash-attn's older names for an RMS norm."""

from typing import Any, cast

import torch
from torch import Tensor

from llmkern.provide.flash_attn import layer_norm

__all__ = ["DropoutAddRMSNorm", "RMSNorm", "dropout_add_rms_norm", "rms_norm"]


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return cast(Tensor, layer_norm.rms_norm_fn(x, weight, None, eps=epsilon))


def dropout_add_rms_norm(
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """Like `rms_norm_fn`. `layerscale` scales each feature of x0, and the mask is of bytes."""
    *results, kept, _ = layer_norm.rms_norm_fn(
        *(x0 if layerscale is None else x0.float() * layerscale, weight, bias, residual),
        eps=epsilon,
        dropout_p=dropout_p,
        rowscale=rowscale,
        prenorm=prenorm,
        residual_in_fp32=residual_in_fp32,
        return_dropout_mask=True,
        out_dtype=x0.dtype,
    )
    if prenorm and residual is None and not residual_in_fp32:
        results[1] = results[1].to(x0.dtype)
    if return_dropout_mask:
        results.append(torch.ones_like(x0, dtype=torch.uint8) if kept is None else kept.byte())
    return results[0] if len(results) == 1 else tuple(results)


class RMSNorm(layer_norm.RMSNorm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)


class DropoutAddRMSNorm(RMSNorm):
    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(hidden_size, eps, device, dtype)
        self.prenorm, self.p, self.residual_in_fp32 = prenorm, p, residual_in_fp32

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:  # type: ignore[override]
        return dropout_add_rms_norm(
            *(x0, residual, self.weight, None, self.p if self.training else 0.0, self.eps),
            prenorm=self.prenorm,
            residual_in_fp32=self.residual_in_fp32,
        )
