"""Python imports this first, in every process of the project's build.

It shows torch the GPUs that were asked for, tells llmkern what setup.py is about to compile, and
keeps the project from downloading a wheel.
"""

import importlib.util
import json
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_HARMLESS_STEPS = "bdist_wheel", "clean", "sdist", "test"


def _show_gpus(torch: Any) -> None:
    """Without a GPU, some projects refuse to build, and others leave their CUDA out in silence."""
    gpus = [divmod(int(sm), 10) for sm in os.environ["LLMKERN_SMS"].split()]

    def capability(device: Any = None) -> tuple[int, int]:
        return gpus[device if isinstance(device, int) else getattr(device, "index", 0) or 0]

    def properties(device: Any = None) -> SimpleNamespace:
        major, minor = capability(device)
        return SimpleNamespace(major=major, minor=minor, name=f"NVIDIA sm{major}{minor}")

    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: len(gpus)
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = capability
    torch.cuda.get_device_properties = properties
    torch.cuda.get_device_name = lambda device=None: properties(device).name


def _survey(setuptools: Any) -> None:
    setup = setuptools.setup

    def surveyed(**options: Any) -> Any:
        # A project's own build steps may make sources and libraries that are not there yet.
        is_plain = not options.get("libraries") and all(
            name in _HARMLESS_STEPS or step.__module__.startswith(("torch.", "setuptools."))
            for name, step in (options.get("cmdclass") or {}).items()
        )
        extensions = list(map(_described, options.get("ext_modules") or ()))
        required = options.get("install_requires") or ()
        lines = required.splitlines() if isinstance(required, str) else list(required)
        answer = {"extensions": extensions, "requires": lines, "is_plain": is_plain}
        Path(os.environ["LLMKERN_SURVEY"]).write_text(json.dumps(answer, default=str))
        # A library that an earlier build left among the sources would count as up to date.
        options.setdefault("options", {}).setdefault("build_ext", {})["force"] = True
        return setup(**options)

    setuptools.setup = surveyed


def _described(extension: Any) -> dict[str, Any]:
    given = extension.extra_compile_args
    flags = given if isinstance(given, dict) else {"nvcc": given}
    return {
        "sources": list(extension.sources),
        "include_dirs": list(extension.include_dirs),
        "libraries": list(extension.libraries),
        "library_dirs": list(extension.library_dirs),
        "link_flags": list(extension.extra_link_args),
        "nvcc_flags": list(flags.get("nvcc", ())),
        "flags": [flag for own in flags.values() for flag in own],
    }


def _refuse_wheels(event: str, arguments: tuple[Any, ...]) -> None:
    """Projects that look for a prebuilt wheel take a 404 to mean that they should compile."""
    if event == "urllib.Request" and arguments[0].partition("?")[0].endswith(".whl"):
        from email.message import Message
        from urllib.error import HTTPError

        raise HTTPError(arguments[0], 404, "llmkern builds from source", Message(), None)


class _AfterImport:
    """An import hook that calls a function with a module, once that has been imported."""

    def __init__(self, functions: dict[str, Callable[[Any], None]]) -> None:
        self._functions = functions

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if not (function := self._functions.pop(name, None)):
            return None
        spec: Any = importlib.util.find_spec(name)
        self._functions[name] = function
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call(module: Any) -> None:
                execute(module)
                function(module)

            spec.loader.exec_module = execute_and_call
        return spec or None


if __name__ == "sitecustomize":
    hook: Any = _AfterImport({"torch": _show_gpus, "setuptools": _survey})
    sys.meta_path.insert(0, hook)
    sys.addaudithook(_refuse_wheels)
