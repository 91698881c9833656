"""Quantising activations, or weights, to FP8 and INT8."""

import torch
from torch import Tensor

from llmkern._C import kernels
from llmkern.ops import checks, quantize_cpu, rows
from llmkern.runtime.errors import ArgumentError
from llmkern.runtime.registry import register_op

QUANTIZED_DTYPES = (torch.float8_e4m3fn, torch.int8)
_INPUT_DTYPES = (*checks.HALF_DTYPES, torch.float32)


def quantize(
    x: Tensor,
    dtype: torch.dtype,
    scale: Tensor | None = None,
    *,
    per_token: bool = True,
    scale_ub: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(q, scale)` such that `q * scale` is close to `x`.

    Values round to the nearest even and saturate. Infinities and NaNs do not count towards a
    scale, and NaN becomes 0, so the results are always finite.

    Args:
        x: (..., K) in float16, bfloat16 or float32. Each row is a token.
        dtype: `torch.float8_e4m3fn` or `torch.int8`.
        scale: A static float32 scale, for all tokens or for each. Without it the scale is dynamic:
            the largest magnitude over 448 for FP8, or over 127 for INT8.
        per_token: Whether a dynamic scale is found for each token, with shape (..., 1), or for
            the whole tensor, with shape (1,).
        scale_ub: One float32 that caps the largest magnitude of a dynamic scale.
        out: Where to write `q`.
    """
    out = _output(x, dtype, out)
    if scale is None:
        if scale_ub is not None:
            checks.tensor("scale_ub", scale_ub, (torch.float32,), x.device)
            if scale_ub.numel() != 1:
                raise checks.wrong_shape("scale_ub", scale_ub, (1,))
        scale = _new_scale(x, per_token)
        _quantize_dynamic(x, out, scale, None, scale_ub)
    elif scale_ub is not None:
        raise ArgumentError(
            "scale_ub caps a dynamic scale, but a static one was given.",
            fix="Leave out scale or scale_ub.",
        )
    else:
        rows.check_per_token("scale", scale, torch.float32, x)
        _quantize_static(x, out, scale, None)
    return out, scale


def quantize_asymmetric(
    x: Tensor,
    scale: Tensor | None = None,
    azp: Tensor | None = None,
    *,
    per_token: bool = True,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return INT8 `(q, scale, azp)` such that `(q - azp) * scale` is close to `x`.

    `azp` is the int32 zero point. Give both it and `scale`, or neither: then the 255 steps span
    the values and zero. All else is as in `quantize`.
    """
    out = _output(x, torch.int8, out)
    if scale is None and azp is None:
        scale = _new_scale(x, per_token)
        azp = torch.empty_like(scale, dtype=torch.int32)
        _quantize_dynamic(x, out, scale, azp, None)
    elif scale is None or azp is None:
        raise ArgumentError(
            "scale and azp are both static or both dynamic, but only one was given.",
            fix="Pass both, or neither.",
        )
    else:
        rows.check_per_token("scale", scale, torch.float32, x)
        rows.check_per_token("azp", azp, torch.int32, x)
        _quantize_static(x, out, scale, azp)
    return out, scale, azp


def _output(x: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    checks.tensor("x", x, _INPUT_DTYPES)
    if x.ndim == 0:
        raise checks.wrong_shape("x", x, "(..., K)")
    if dtype not in QUANTIZED_DTYPES:
        raise ArgumentError(f"dtype must be torch.float8_e4m3fn or torch.int8, but is {dtype!r}.")
    if out is None:
        return x.new_empty(x.shape, dtype=dtype)
    checks.output("out", out, x.shape, dtype, x.device)
    return out


def _new_scale(x: Tensor, per_token: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], 1) if per_token else (1,), dtype=torch.float32)


@register_op(mutates=("out", "scale", "azp"))
def _quantize_dynamic(
    x: Tensor, out: Tensor, scale: Tensor, azp: Tensor | None, limit: Tensor | None
) -> None:
    if x.numel():
        _quantize(x, out, scale, azp, limit, dynamic=True)
        return
    scale.fill_(quantize_cpu.LEAST_SCALE)
    if azp is not None:
        azp.fill_(-128)


@register_op(mutates=("out",))
def _quantize_static(x: Tensor, out: Tensor, scale: Tensor, azp: Tensor | None) -> None:
    if x.numel():
        _quantize(x, out, scale.contiguous(), rows.dense(azp), None, dynamic=False)


def _quantize(
    x: Tensor, out: Tensor, scale: Tensor, azp: Tensor | None, limit: Tensor | None, dynamic: bool
) -> None:
    x, result = rows.matrix(x), rows.destination(out)
    rows.check_extents("x", *x.shape)
    if kernels.serves(x):
        x = x if x.stride(1) == 1 else x.contiguous()
        kernels.call("quantize", "quantize", x, result, scale, azp, limit, dynamic)
    else:
        if dynamic:
            quantize_cpu.measure(x, out.dtype, scale, azp, limit)
        quantize_cpu.quantize(x, result, scale, azp)
    rows.deliver(result, out)
