"""The product of FP8 or INT8 matrices, with its scales and bias."""

import torch
from torch import Tensor

from llmkern._C import kernels
from llmkern.ops import checks, rows, scaled_mm_cpu
from llmkern.ops.quantize import QUANTIZED_DTYPES
from llmkern.runtime.errors import ArgumentError, LaunchError
from llmkern.runtime.registry import register_op

_ALIGNMENT = 16  # Of K and of every row's address, for cp.async and TMA.
_INT8_DEPTH = 1 << 17  # This many products of -128 and -128 overflow the tensor cores' int32.


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    azp: Tensor | None = None,
    azp_adj: Tensor | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """Return `scale_a * scale_b * ((a - azp) @ b) + bias`, of shape (..., N).

    Args:
        a: (..., K) in float8_e4m3fn or int8. Each row is a token.
        b: (K, N) in the same dtype, and column-major: `weight.t()`. Other layouts, and a K that
            is no multiple of 16, cost a copy on each call.
        scale_a: float32, one value or one for each token.
        scale_b: float32, one value or one for each of the N channels.
        out_dtype: float16 or bfloat16. The PyTorch path also has float32.
        bias: N values in `out_dtype`.
        out: Where to write the result.
        azp: INT8 only. The int32 zero point of `a`, one value or one for each token.
        azp_adj: INT8 only. `b.sum(0)` in int32, which is computed on each call if `azp` comes
            alone. Without `azp`, it is those sums times the one zero point of `a`.
        use_fast_accum: Let FP8 sums stay in the tensor cores, whose error grows with K.
    """
    checks.tensor("a", a, QUANTIZED_DTYPES)
    device = a.device
    checks.tensor("b", b, (a.dtype,), device)
    if a.ndim == 0:
        raise checks.wrong_shape("a", a, "(..., K)")
    if b.ndim != 2 or b.shape[0] != a.shape[-1]:
        raise checks.wrong_shape("b", b, f"({a.shape[-1]}, N), like weight.t()")
    if out_dtype not in checks.HALF_DTYPES and out_dtype != torch.float32:
        raise _wrong_out_dtype(out_dtype)

    rows.check_per_token("scale_a", scale_a, torch.float32, a)
    _check_per_channel("scale_b", scale_b, torch.float32, b, or_one=True)
    if bias is not None:
        _check_per_channel("bias", bias, out_dtype, b)
    if azp is not None:
        rows.check_per_token("azp", azp, torch.int32, a)
    if azp_adj is not None:
        _check_per_channel("azp_adj", azp_adj, torch.int32, b)
    if (azp is not None or azp_adj is not None) and a.dtype != torch.int8:
        raise ArgumentError(
            f"azp and azp_adj are for torch.int8, but a is {a.dtype}.", fix="Leave them out."
        )

    shape = (*a.shape[:-1], b.shape[1])
    if out is None:
        out = a.new_empty(shape, dtype=out_dtype)
    else:
        checks.output("out", out, shape, out_dtype, device)
    _scaled_mm(a, b, out, scale_a, scale_b, bias, azp, azp_adj, bool(use_fast_accum))
    return out


def _check_per_channel(
    name: str, value: Tensor, dtype: torch.dtype, b: Tensor, or_one: bool = False
) -> None:
    checks.tensor(name, value, (dtype,), b.device)
    size, channels = value.numel(), b.shape[1]
    if size == 1 and (or_one or channels == 1):
        return
    if size != channels or channels not in value.shape:
        raise checks.wrong_shape(name, value, f"({channels},){' or (1,)' if or_one else ''}")


def _wrong_out_dtype(dtype: object) -> ArgumentError:
    return ArgumentError(
        "out_dtype must be torch.float16 or torch.bfloat16 (or torch.float32 on the CPU), "
        f"but is {dtype!r}."
    )


@register_op(mutates=("out",))
def _scaled_mm(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    azp: Tensor | None,
    azp_adj: Tensor | None,
    use_fast_accum: bool,
) -> None:
    if out.numel() == 0:
        return
    rows.check_extents("The product", rows.count(a), *b.shape)
    a, result = rows.matrix(a), rows.destination(out)
    if azp is not None and azp_adj is None:
        azp_adj = b.sum(0, dtype=torch.int32)
    if kernels.serves(a):
        _launch(a, b, result, (scale_a, scale_b, bias, azp, azp_adj), use_fast_accum)
    else:
        scaled_mm_cpu.scaled_mm(a, b, result, scale_a, scale_b, bias, azp, azp_adj)
    rows.deliver(result, out)


def _launch(
    a: Tensor, b: Tensor, out: Tensor, vectors: tuple[Tensor | None, ...], use_fast_accum: bool
) -> None:
    if out.dtype == torch.float32:
        raise _wrong_out_dtype(out.dtype)
    is_int8, depth = a.dtype == torch.int8, b.shape[0]
    splits = depth // (_INT8_DEPTH - _ALIGNMENT) + 1 if is_int8 else 1
    step = splits * _ALIGNMENT
    padded_depth = max(depth + -depth % step, step)

    family = "scaled_mm_int8" if is_int8 else "scaled_mm_fp8"
    operands = _aligned(a, 1, padded_depth), _aligned(b, 0, padded_depth)
    try:
        kernels.call(
            family, family, *operands, out, *map(rows.dense, vectors), splits, use_fast_accum
        )
    except LaunchError as error:
        gpu = torch.cuda.get_device_name(a.device) if a.is_cuda else "simulated"
        raise LaunchError(
            f"scaled_mm of {tuple(a.shape)} by {tuple(b.shape)}, from {a.dtype} to {out.dtype}, "
            f"failed on {a.device} ({gpu}).\n  {error.message}",
            fix=error.fix,
        ) from None


def _aligned(operand: Tensor, k: int, depth: int) -> Tensor:
    """`operand`, or a copy padded with zeros, whose dimension `k` is dense, aligned and `depth`."""
    sizes, strides = operand.shape, operand.stride()
    between = strides[1 - k] if sizes[1 - k] > 1 else depth
    is_dense = sizes[k] == depth and strides[k] == 1 and between >= depth
    if is_dense and (between | operand.data_ptr()) % _ALIGNMENT == 0:
        return operand
    padded = operand.new_empty(sizes[1 - k], depth, dtype=torch.uint8)
    padded[:, : sizes[k]] = operand.view(torch.uint8).movedim(k, 1)
    padded[:, sizes[k] :] = 0
    return padded.movedim(1, k)
