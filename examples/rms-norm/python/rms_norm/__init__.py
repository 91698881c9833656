"""A fused residual add and RMSNorm, built with llmkern."""

from rms_norm._C import kernels
from rms_norm._runtime import errors
from rms_norm.norm import add_rms_norm

supports = kernels.supports

__all__ = ["add_rms_norm", "errors", "supports"]
