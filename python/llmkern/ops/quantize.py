"""Quantising activations, or weights, to FP8 and INT8."""

from typing import Any

import torch
from torch import Tensor

from llmkern._C import kernels
from llmkern.ops import checks, rows
from llmkern.ops.calls import function, op
from llmkern.ops.plan import Plan, Planner
from llmkern.ops.torch_path import quantize as torch_path
from llmkern.runtime.errors import ArgumentError

QUANTIZED_DTYPES = (torch.float8_e4m3fn, torch.int8)
_INPUT_DTYPES = (*checks.HALF_DTYPES, torch.float32)


@function
def quantize(
    plan: Planner,
    x: Tensor,
    dtype: torch.dtype,
    scale: Tensor | None = None,
    *,
    per_token: bool = True,
    scale_ub: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(q, scale)` such that `q * scale` is close to `x`.

    Values round to the nearest even and saturate. An infinity or NaN becomes NaN in FP8. INT8 has
    no NaN, so there the returned scale that it falls under is NaN, even if `scale` was given.

    Args:
        x: (..., K) in float16, bfloat16 or float32. Each row is a token.
        dtype: `torch.float8_e4m3fn` or `torch.int8`.
        scale: A static float32 scale, for all tokens or for each. Without it the scale is dynamic:
            the largest magnitude over 448 for FP8, or over 127 for INT8.
        per_token: Whether the returned scale is for each token, with shape (..., 1), or for the
            whole tensor, with shape (1,). A static one for FP8, or for each token, keeps its shape.
        scale_ub: One float32 that caps the largest magnitude of a dynamic scale.
        out: Where to write `q`.
    """
    out = _output(plan, x, dtype, out)
    if scale is None:
        if scale_ub is not None:
            checks.tensor("scale_ub", scale_ub, (torch.float32,), x.device)
            if scale_ub.numel() != 1:
                raise checks.wrong_shape("scale_ub", scale_ub, (1,))
        scale = _new_scale(plan, x, per_token)
        _quantize_dynamic(plan, x, out, scale, None, scale_ub)
    elif scale_ub is not None:
        raise ArgumentError(
            "scale_ub caps a dynamic scale, but a static one was given.",
            fix="Leave out scale or scale_ub.",
        )
    else:
        rows.check_per_token("scale", scale, torch.float32, x)
        scale = _with_static_scale(plan, x, out, scale, None, per_token)
    return out, scale


@function
def quantize_asymmetric(
    plan: Planner,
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
    out = _output(plan, x, torch.int8, out)
    if scale is None and azp is None:
        scale = _new_scale(plan, x, per_token)
        azp = plan.new(scale, dtype=torch.int32)
        _quantize_dynamic(plan, x, out, scale, azp, None)
    elif scale is None or azp is None:
        raise ArgumentError(
            "scale and azp are both static or both dynamic, but only one was given.",
            fix="Pass both, or neither.",
        )
    else:
        rows.check_per_token("scale", scale, torch.float32, x)
        rows.check_per_token("azp", azp, torch.int32, x)
        scale = _with_static_scale(plan, x, out, scale, azp, per_token)
    return out, scale, azp


def _output(plan: Planner, x: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    checks.tensor("x", x, _INPUT_DTYPES)
    if x.ndim == 0:
        raise checks.wrong_shape("x", x, "(..., K)")
    if dtype not in QUANTIZED_DTYPES:
        raise ArgumentError(f"dtype must be torch.float8_e4m3fn or torch.int8, but is {dtype!r}.")
    return checks.output(plan, out, x, None, dtype)


def _new_scale(plan: Planner, x: Tensor, per_token: bool) -> Any:
    return plan.new(x, (*x.shape[:-1], 1) if per_token else (1,), torch.float32)


def _with_static_scale(
    plan: Planner, x: Tensor, out: Tensor, scale: Tensor, azp: Tensor | None, per_token: bool
) -> Tensor:
    """Quantise, and return the scale. For INT8 that is a copy, which has room for NaN."""
    copy = None
    if out.dtype == torch.int8:
        copy = _new_scale(plan, x, True) if per_token and scale.numel() == 1 else plan.new(scale)
    _quantize_static(plan, x, out, scale, azp, copy)
    return scale if copy is None else copy


@op(mutates=("out", "scale", "azp"))
def _quantize_dynamic(
    plan: Plan, x: Tensor, out: Tensor, scale: Tensor, azp: Tensor | None, scale_ub: Tensor | None
) -> None:
    _quantize(plan, x, out, None, scale, azp, scale_ub)


@op(mutates=("out", "scale_out"))
def _quantize_static(
    plan: Plan, x: Tensor, out: Tensor, scale: Tensor, azp: Tensor | None, scale_out: Tensor | None
) -> None:
    _quantize(plan, x, out, plan.contiguous(scale), scale_out, plan.contiguous(azp), None)


def _quantize(plan: Plan, x: Tensor, out: Tensor, *vectors: Tensor | None) -> None:
    rows.check_extents("x", rows.count(x), x.shape[-1])
    if not kernels.serves(x) or not x.numel():
        plan.run(torch_path.quantize, x, out, *vectors)
        return
    source, result = rows.matrix(x) or rows.matrix(plan.copy(x)), rows.destination(plan, out)
    plan.launch("quantize", "quantize", source, rows.matrix(result), *vectors)
    rows.deliver(plan, result, out)
