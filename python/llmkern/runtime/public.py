"""llmkern's loader. In another project's wheel, this file is the `__init__.py` of `_runtime`."""

from . import errors
from .registry import register_op
from .shim import Shim

__all__ = ["Shim", "errors", "register_op"]
