"""The script that imports other code on doctor's behalf, in a process that may hang or crash.

It imports as the user's own `python` would, from the current folder first. So it takes nothing
from llmkern, which might then be another copy.
"""

import ctypes
import json
import os
import re
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

opened: list[str] = []  # The libraries that ctypes has tried to load.


def answer(**fields: object) -> None:
    print(f"\n{sys.argv[1]}{json.dumps(fields)}", file=sys.__stdout__, flush=True)


def locate(package: str) -> list[str]:
    """Answer with the folders, or the file, that the package would be imported from."""
    spec = find_spec(package)
    if spec and spec.origin:
        places = [spec.origin.removesuffix("/__init__.py")]
    else:
        places = list(spec.submodule_search_locations or ()) if spec else []
    answer(places=places, hollow=not (spec and spec.origin))
    return places


def describe_torch() -> None:
    if locate("torch"):
        torch = import_module("torch")
        # torch.cuda.get_arch_list of older releases gives nothing without a GPU.
        archs = torch._C._cuda_getArchFlags() if torch.version.cuda else None
        answer(version=str(torch.__version__), cuda=torch.version.cuda, archs=(archs or "").split())
        answer_mapped()


def try_imports(modules: str, library: str = "") -> None:
    """A package often survives a library that fails, or loads it late, so that is tried too."""
    try:
        for module in filter(None, modules.split(",")):
            import_module(module)
    except Exception as error:
        answer_error(error)
    if library:
        with suppress(OSError):
            ctypes.CDLL(library)
    answer_mapped()


def answer_mapped() -> None:
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    answer(mapped=sorted(set(re.findall(r" (/.*\.so[\d.]*)$", maps, re.MULTILINE))))


def answer_error(error: BaseException) -> None:
    answer(error=f"{type(error).__name__}: {error}")
    if isinstance(error, ModuleNotFoundError):
        answer(missing_module=error.name)
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ImportError) and cause.path and cause.path.endswith(".so"):
            answer(failed_library=cause.path)
        elif isinstance(cause, OSError) and opened:
            answer(failed_library=opened[-1])
        cause = cause.__cause__ or cause.__context__


def note_opening(event: str, arguments: tuple[object, ...]) -> None:
    if event == "ctypes.dlopen" and arguments[0]:
        opened.append(str(arguments[0]))


def run_checks(package: str, device: str, *kernels: str) -> None:
    """Stop at the first failure: after a fault, CUDA refuses all else in this process."""
    shim = import_module(f"{package}._C").kernels
    checks = import_module(shim.self_test).CHECKS if shim.self_test else {}
    for kernel in kernels:
        if kernel in checks:
            answer(started=kernel, alternative=shim.alternatives.get(kernel))
            checks[kernel](device)
            answer(passed=kernel)


if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(Path.cwd())
    sys.addaudithook(note_opening)
    try:
        globals()[sys.argv[2]](*sys.argv[3:])
    except BaseException as error:
        answer_error(error)
    os._exit(0)  # torch takes long to shut down, and a package may have left threads running.
