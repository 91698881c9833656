"""The attention functions, which are llmkern's own, with nothing in between."""

from llmkern.ops.attention.cached import flash_attn_with_kvcache
from llmkern.ops.attention.flash import flash_attn_func, flash_attn_varlen_func
from llmkern.ops.attention.packed import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
