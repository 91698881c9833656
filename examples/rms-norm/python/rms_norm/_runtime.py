"""llmkern's loader. In a wheel, a copy of it takes this file's place, so users need only torch."""

try:
    from llmkern import Shim, errors, register_op
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"A checkout of rms_norm needs {error.name}. "
        "Install torch, and llmkern from its wheel or its git URL.",
        name=error.name,
    ) from error

__all__ = ["Shim", "errors", "register_op"]
