"""Keeps `attn_implementation="llmkern"` from models that compute attention themselves.

transformers lets any model take any registered name. One such as BLOOM would then never call
llmkern, and would misread its masks: an absent one as "not causal", booleans as biases.
"""

from functools import cache
from typing import Any

from transformers import PreTrainedModel

from llmkern.engines.transformers.attention import NAME
from llmkern.runtime.errors import EngineError

_admit = PreTrainedModel.get_correct_attn_implementation


@cache
def install() -> None:
    PreTrainedModel.get_correct_attn_implementation = _admit_if_it_calls_us


def _admit_if_it_calls_us(self: Any, *arguments: Any, **options: Any) -> str:
    name: str = _admit(self, *arguments, **options)
    fused = self._supports_sdpa or self._supports_flash_attn
    if name == NAME and not (fused and self._can_set_attn_implementation()):
        raise EngineError(
            f"{type(self).__name__} computes attention itself, so llmkern cannot take its place.",
            fix='Use attn_implementation="eager" for this model, or for this part of it.',
        )
    return name
