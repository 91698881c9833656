"""The wheel that stands in for flash-attn. Each of its modules only imports from llmkern."""

from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile, ZipInfo

from llmkern.build.repack import repack
from llmkern.provide import flash_attn
from llmkern.provide.flash_attn import DISTRIBUTION, FA3_MODULE, MODULES, RELEASE, VERSION
from llmkern.runtime.errors import RequestError

_STEM = f"{DISTRIBUTION.replace('-', '_')}-{VERSION}"
# It does not require llmkern by name, which an installer would look for in a public index.
_METADATA = f"""\
Metadata-Version: 2.4
Name: {DISTRIBUTION}
Version: {VERSION}
Summary: llmkern's stand-in for flash-attn: its names, on llmkern's kernels. It needs llmkern.
License-Expression: Apache-2.0
Requires-Python: >=3.10
Requires-Dist: torch
"""
_WHEEL = "Wheel-Version: 1.0\nGenerator: llmkern\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_HEAD = f'''\
"""Part of llmkern's stand-in for flash-attn. `llmkern provide flash-attn` wrote it."""

try:
    from {flash_attn.__name__} import absent as _absent
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "flash-attn {VERSION} is llmkern's stand-in for flash-attn, and the llmkern that it "
        "needs is not installed.\\nFix: Install llmkern, or run: pip uninstall flash-attn",
        name=error.name,
    ) from error
'''


def write_wheel(folder: Path, *, fa3: bool = True) -> Path:
    """The same arguments give the same bytes."""
    modules = [name for name in MODULES if fa3 or name != FA3_MODULE]
    files = {_path(name): _source(name) for name in modules}
    info = f"{_STEM}.dist-info"
    files[f"{info}/METADATA"], files[f"{info}/WHEEL"] = _METADATA, _WHEEL
    # Python 3.10 learns only from this file which distribution a package belongs to.
    files[f"{info}/top_level.txt"] = "".join(f"{name}\n" for name in modules if "." not in name)

    record = ZipInfo(f"{info}/RECORD")
    record.external_attr = 0o100644 << 16
    name = f"{_STEM}-py3-none-any.whl"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as scratch:
            with ZipFile(wheel := Path(scratch, name), "w") as archive:
                archive.writestr(record, "")
            repack(wheel, {path: text.encode() for path, text in files.items()})
            return wheel.replace(folder / name)
    except OSError as error:
        raise RequestError(
            f"The wheel cannot be written to {folder}: {error.strerror}.",
            fix="Name another folder with --out.",
        ) from None


def _path(module: str) -> str:
    is_package = any(name.startswith(f"{module}.") for name in MODULES)
    return module.replace(".", "/") + ("/__init__.py" if is_package else ".py")


def _source(module: str) -> str:
    lines = [f"from {flash_attn.__name__}.{source} import *" for source in MODULES[module]]
    if module == "flash_attn.flash_attn_interface":
        lines.append(f"from {flash_attn.__name__} import extension as flash_attn_gpu")
    if module == "flash_attn":
        # Programs compare the version as text, and so must not see the wheel's local part.
        lines += "from . import flash_attn_interface", "", f'__version__ = "{RELEASE}"'
    return "\n".join([_HEAD, *lines, "_absent.explain(globals())", ""])
