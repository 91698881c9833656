import torch
from torch import Tensor

from rms_norm._C import kernels
from rms_norm._runtime import register_op


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float = 1e-6) -> None:
    """In place: `residual += x`, then `x = residual / rms(residual) * weight`."""
    if x.ndim != 2 or x.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError("x must be (tokens, width), in float16 or bfloat16.")
    tensors = {"x": (x, x.shape), "residual": (residual, x.shape), "weight": (weight, x.shape[1:])}
    for name, (tensor, shape) in tensors.items():
        found = tensor.shape, tensor.dtype, tensor.device
        if found != (shape, x.dtype, x.device) or not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous {x.dtype} {tuple(shape)} on {x.device}.")
    _add_rms_norm(x, residual, weight, epsilon)


@register_op(mutates=("x", "residual"))
def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
    if kernels.serves(x):
        kernels.call("rms_norm", "add_rms_norm", x, residual, weight, epsilon)
    else:
        residual += x
        x.copy_(torch.rms_norm(residual.float(), weight.shape, weight.float(), epsilon))
