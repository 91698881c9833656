"""Makes vLLM choose llmkern's kernels, and stops it where it chooses others though ours apply.

vLLM chooses while it builds the layers, so all of this happens before any weights are fetched.
"""

from functools import cache
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from llmkern.engines.vllm import BACKEND, logger
from llmkern.engines.vllm.attention import LlmkernAttention, LlmkernBackend
from llmkern.engines.vllm.linear import LlmkernFp8Linear, LlmkernInt8Linear
from llmkern.runtime.errors import EngineError

# By vLLM's names for quantisation schemes.
_LINEAR_KERNELS: dict[str, Any] = {"fp8_w8a8": LlmkernFp8Linear, "int8_w8a8": LlmkernInt8Linear}
_choose_linear_kernel = linear.choose_scaled_mm_linear_kernel
_say_once = cache(logger.info)
_warn_once = cache(logger.warning)


@cache
def install() -> None:
    register_backend(AttentionBackendEnum[BACKEND], ".".join(LlmkernBackend.full_cls_name()))
    register_module_module_registration_hook(_check_attention)

    # vLLM takes the first kernel that fits, and `register_linear_kernel` would put ours last.
    platform = current_platform._enum
    linear._POSSIBLE_FP8_KERNELS.setdefault(platform, []).insert(0, LlmkernFp8Linear)
    linear._POSSIBLE_INT8_KERNELS.setdefault(platform, []).insert(0, LlmkernInt8Linear)
    linear.choose_scaled_mm_linear_kernel = _choose_and_check


def _check_attention(parent: nn.Module, name: str, layer: Any) -> None:
    if not isinstance(layer, Attention):
        return
    if not isinstance(layer.impl, LlmkernAttention):
        raise EngineError(
            f"vLLM chose {layer.attn_backend.get_name()} for {layer.layer_name}, not llmkern.",
            fix=f"Pass --attention-backend {BACKEND}, and no other choice of attention backend. "
            "If the model insists on its own, use `vllm serve`.",
        )
    _say_once("llmkern runs the attention layers.")


def _choose_and_check(config: Any, *arguments: Any, quantization: str, **options: Any) -> Any:
    chosen = _choose_linear_kernel(config, *arguments, quantization=quantization, **options)
    ours: Any = _LINEAR_KERNELS.get(quantization)
    if chosen is ours:
        _say_once(f"llmkern runs the {quantization} linear layers.")
        return chosen
    reason = "llmkern has no kernel for them."
    if ours:
        reason = ours.is_supported()[1] or ours.can_implement(config)[1]
    if not reason:
        raise EngineError(
            f"vLLM chose {chosen.__name__} for the {quantization} linear layers, "
            "though llmkern's kernel applies.",
            fix=f"Leave out --linear-backend, and keep {ours.__name__} out of "
            "VLLM_DISABLED_KERNELS.",
        )
    _warn_once(f"The {quantization} linear layers stay with vLLM's {chosen.__name__}: {reason}")
    return chosen
