"""Continuous batching, which transformers offers only to flash attention.

Left alone, it would swap llmkern for a flash attention from the Hub, or refuse. So while it runs,
the model uses llmkern's flash-attn functions, from the `kernels` package in the folder `kernel`.
"""

import os
from functools import cache
from pathlib import Path
from typing import Any

from transformers import ContinuousBatchingManager

from llmkern.engines.transformers.attention import NAME
from llmkern.runtime.errors import EngineError

# transformers uses block tables only if the name says flash and 2.
_KERNEL = "llmkern/flash-attn2"
_switch = ContinuousBatchingManager.switch_to_cb_friendly_attn


@cache
def install() -> None:
    ContinuousBatchingManager.switch_to_cb_friendly_attn = _switch_to_flash_functions


def _switch_to_flash_functions(self: Any, model: Any, *arguments: Any, **options: Any) -> None:
    if model.config._attn_implementation != NAME:
        _switch(self, model, *arguments, **options)
        return

    local = [entry for entry in os.environ.get("LOCAL_KERNELS", "").split(":") if entry]
    ours = f"{_KERNEL}={Path(__file__).with_name('kernel')}"
    os.environ["LOCAL_KERNELS"] = ":".join(dict.fromkeys([*local, ours]))
    for module in model.modules():
        # A model with sinks lists the kernels that have them, and replaces any other.
        if compatible := getattr(module, "_compatible_flash_implementations", None):
            module._compatible_flash_implementations = list(dict.fromkeys([*compatible, _KERNEL]))

    model.set_attn_implementation(_KERNEL)
    _switch(self, model, *arguments, **options)
    self._original_attn_impl = NAME  # Restored when the manager stops.

    if model.config._attn_implementation.startswith("paged|") and (lost := _dropped(model)):
        model.set_attn_implementation(NAME)
        raise EngineError(
            f"In continuous batching, this release of transformers drops the model's {lost}.",
            fix="pip install --upgrade transformers, or use generate().",
        )


def _dropped(model: Any) -> str:
    """What the older, `paged|` wrapper of the flash functions would not pass on to them."""
    config = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        return "softcap"
    layers = [module for module in model.modules() if hasattr(module, "is_causal")]
    told = any(hasattr(layer, "sliding_window") for layer in layers)
    return "sliding window" if getattr(config, "sliding_window", None) and not told else ""
