"""The errors for whatever flash-attn has and the stand-in lacks."""

import sys
from typing import Any

from llmkern.provide.flash_attn import MODULES, VERSION
from llmkern.runtime.errors import ArgumentError

_WHAT = f"flash-attn {VERSION} is llmkern's stand-in for flash-attn"
_FIX = (
    "llmkern's docs/flash-attn.md lists what it has. For the rest, put the real package in its "
    "place: pip uninstall flash-attn, and then install flash-attn."
)


class _LastFinder:
    """Python asks it only for modules that no other finder has."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        # A program that only looks, with importlib.util.find_spec, must still be told None.
        is_import = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        if is_import and name.rpartition(".")[0] in MODULES:
            # `from module import name` would swallow the error if it had a `name`.
            raise ModuleNotFoundError(f"{_WHAT}, and has no {name}.\nFix: {_FIX}")


def explain(namespace: dict[str, Any]) -> None:
    """Make a failed import from this module say what package it is. `hasattr` works as ever."""

    def getattr_(name: str) -> object:
        raise AttributeError(f"{_WHAT}, and has no {namespace['__name__']}.{name}.\nFix: {_FIX}")

    namespace["__getattr__"] = getattr_
    # Only in a package does Python look for a missing name as a module, and so ask the finder.
    namespace.setdefault("__path__", [])
    if _LastFinder not in sys.meta_path:
        sys.meta_path.append(_LastFinder)


def refuse(**options: object) -> None:
    """Require that none of these options is in use."""
    for name, value in options.items():
        if value is not None:
            raise ArgumentError(f"{_WHAT}, and cannot take {name} in this call.", fix=_FIX)
