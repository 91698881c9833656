"""Runs compressed-tensors W8A8 checkpoints on scaled_mm. transformers would decompress them."""

from typing import Any

import torch
from torch import Tensor, nn

import llmkern
from llmkern import quantize, quantize_asymmetric, scaled_mm
from llmkern.runtime.errors import EngineError

_KERNELS = {torch.float8_e4m3fn: "scaled_mm_fp8", torch.int8: "scaled_mm_int8"}


class ScaledLinear(nn.Module):
    """A linear layer that keeps its weights in 8 bits, and quantises its input to match."""

    weight_bits: Tensor
    weight_scale_bits: Tensor
    input_scale_bits: Tensor | None
    input_zero_point: Tensor | None
    column_sums: Tensor | None

    def __init__(self, layer: Any) -> None:
        super().__init__()
        inputs = layer.quantization_scheme.input_activations
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight_dtype = layer.weight.dtype
        # A static scale comes back for each token, so that one token's overflow spoils no other.
        self.per_token = inputs.strategy == "token" or not inputs.dynamic
        self.bias = layer.bias

        # Held as integers, because `model.to(dtype)` converts every floating-point tensor.
        static, symmetric = not inputs.dynamic, inputs.symmetric
        buffers = {
            "weight_bits": layer.weight.data.view(torch.int8),
            "weight_scale_bits": _bits(layer.weight_scale),
            "input_scale_bits": _bits(layer.input_scale) if static else None,
            "input_zero_point": layer.input_zero_point.int() if static and not symmetric else None,
            "column_sums": None if symmetric else layer.weight.sum(1, dtype=torch.int32),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    @property
    def weight(self) -> Tensor:
        return self.weight_bits.view(self.weight_dtype)

    def forward(self, x: Tensor) -> Tensor:
        scale = None if self.input_scale_bits is None else self.input_scale_bits.view(torch.float32)
        azp = None
        if self.column_sums is None:
            q, scale = quantize(x, self.weight_dtype, scale, per_token=self.per_token)
        else:
            q, scale, azp = quantize_asymmetric(
                x, scale, self.input_zero_point, per_token=self.per_token
            )
        scales = scale, self.weight_scale_bits.view(torch.float32)
        return scaled_mm(
            q, self.weight.t(), *scales, x.dtype, self.bias, azp=azp, azp_adj=self.column_sums
        )

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.weight_dtype}"


def _bits(scale: Tensor) -> Tensor:
    return scale.data.float().flatten().view(torch.int32)


def use_scaled_mm(model: Any) -> int:
    """Put the model's FP8 and INT8 layers on scaled_mm, in place, and return how many there are.

    Call it before the first forward pass. If a layer cannot run, the model is left as it was.
    """
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if getattr(getattr(layer, "quantization_scheme", None), "weights", None)
    }
    if not layers and not any(isinstance(layer, ScaledLinear) for layer in model.modules()):
        raise EngineError(
            f"This {type(model).__name__} has no layers quantised by compressed-tensors.",
            fix="Load an FP8 or INT8 checkpoint in that format, such as llm-compressor writes.",
        )
    for name, layer in layers.items():
        _require_support(name, layer)
    for name, layer in layers.items():
        model.set_submodule(name, ScaledLinear(layer))
    if hook := vars(model).pop("ct_decompress_hook", None):
        hook.remove()
    model.save_pretrained = _refuse_to_save
    return sum(isinstance(layer, ScaledLinear) for layer in model.modules())


def _require_support(name: str, layer: Any) -> None:
    scheme = layer.quantization_scheme
    weights, inputs = scheme.weights, scheme.input_activations
    transforms = any(True for _ in layer.children())
    obstacles = {
        "is no plain linear layer": not isinstance(layer, nn.Linear) or transforms,
        "is not W8A8": not inputs or (weights.num_bits, inputs.num_bits) != (8, 8),
        "mixes FP8 and INT8": inputs and inputs.type != weights.type,
        "has scales per group or block": weights.strategy not in ("tensor", "channel")
        or (inputs and inputs.strategy not in ("tensor", "token")),
        "has zero points on its weights": not weights.symmetric,
        "has zero points in FP8": inputs and inputs.type == "float" and not inputs.symmetric,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise EngineError(
                f"scaled_mm cannot run {name}, which {obstacle}.",
                fix="Leave out use_scaled_mm, and transformers decompresses the checkpoint.",
            )
    if (dtype := getattr(layer, "weight", torch.empty(0)).dtype) not in _KERNELS:
        raise EngineError(
            f"The weights of {name} are packed or already decompressed.",
            fix="Call use_scaled_mm straight after from_pretrained, before any forward pass.",
        )
    if not (support := llmkern.supports(_KERNELS[dtype], layer.weight.device)):
        raise EngineError(f"scaled_mm cannot run {name}. {support.reason}")


def _refuse_to_save(*arguments: Any, **options: Any) -> None:
    raise EngineError(
        "After use_scaled_mm, the model's tensors are no longer in the checkpoint's format.",
        fix="Save it before calling use_scaled_mm.",
    )
