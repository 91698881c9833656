"""Whether a wheel holds what its name says, and whether the audit could read all of it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from llmkern.audit.contents import Contents
from llmkern.audit.coverage import Coverage
from llmkern.audit.findings import Finding, Severity, some
from llmkern.audit.imports import Imports
from llmkern.audit.library import LibraryReport
from llmkern.runtime import manifest

_ONE_PYTHON = re.compile(r"([^.]+)\.cpython-3(\d+)\w*-[\w-]+\.so")
_MACH_O = b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"
_UNREAD = {  # By suffix.
    **dict.fromkeys([".dll", ".pyd", ".exe"], "Windows binaries"),
    **dict.fromkeys([".dylib"], "macOS binaries"),
    **dict.fromkeys([".a", ".lib", ".o"], "static libraries or objects"),
    **dict.fromkeys([".cubin", ".fatbin", ".ptx", ".hsaco"], "GPU code outside any library"),
    **dict.fromkeys([".whl", ".zip", ".tar", ".tgz", ".xz", ".zst"], "archives"),
}


def unread_files(contents: Contents, libraries: Mapping[Path, object]) -> Iterator[Finding]:
    kinds: dict[str, list[str]] = {}
    for file in contents.files:
        if file not in libraries and (kind := _unread_kind(file)):
            kinds.setdefault(kind, []).append(contents.name(file))
    for kind, names in kinds.items():
        yield Finding(
            "unread-file",
            "warning" if kind.endswith("binaries") else "note",
            f"Audit does not read {kind}, so nothing here speaks for {some(names)}.",
        )


def _unread_kind(file: Path) -> str | None:
    if file.suffix == ".so":
        with file.open("rb") as stream:
            return _UNREAD[".dylib"] if stream.read(4) in _MACH_O else None
    return _UNREAD.get(".tar" if file.name.endswith(".tar.gz") else file.suffix.lower())


def modules_for_one_python(
    contents: Contents, libraries: Mapping[Path, LibraryReport], imports: Imports
) -> Iterator[Finding]:
    """Python finds `a.cpython-39-*.so` only if it is Python 3.9."""
    for file, report in libraries.items():
        match = _ONE_PYTHON.fullmatch(file.name)
        if not (match and report.linkage.is_python_module):
            continue
        others = [o for o in libraries if o != file and o.match(f"{file.parent}/{match[1]}.*")]
        let_down = [
            t for t in contents.tags if t.abi == "abi3" or t.interpreter != f"cp3{match[2]}"
        ]
        if let_down and all(_ONE_PYTHON.fullmatch(other.name) for other in others):
            tag = min(let_down, key=str)
            yield Finding(
                "one-python-module",
                "error" if imports.is_imported(file) and not others else "warning",
                f"is found by Python 3.{match[2]} alone, but the tag {tag.interpreter}-{tag.abi} "
                "lets others install the wheel",
                f"Build it with Py_LIMITED_API as {match[1]}.abi3.so, or make one wheel a Python.",
                contents.name(file),
            )


def label_findings(
    contents: Contents, libraries: Mapping[Path, LibraryReport]
) -> Iterator[Finding]:
    """A build that finds no GPU or no nvcc often drops its CUDA code, and keeps its label."""
    label = contents.version.partition("+")[2]
    units = [unit for report in libraries.values() for unit in report.units if unit.kernels]
    fix = "Build it again, and see that nvcc compiles its CUDA sources."
    if not units and re.search(r"cu(?:da)?\.?\d\d|sm\d\d", label):
        calls_cuda = any(report.linkage.calls_cuda for report in libraries.values())
        names = {file.name for file in contents.files}
        compiles_later = (
            contents.platforms == ["any"]
            and manifest.BUILDABLE_FILE not in names
            and any(name.endswith((".cu", ".cuh")) for name in names)
        )
        severity: Severity = "warning" if calls_cuda or compiles_later else "error"
        message = f"Its version is labelled +{label}, but there is no CUDA kernel in it."
        yield Finding("label-mismatch", severity, message, fix)
    elif units:
        for sm in map(int, re.findall(r"sm(\d\d\d?)", label)):
            if Coverage.of(units, sm).verdict == "no":
                message = f"Its version is labelled +{label}, but it has no code for sm{sm}."
                yield Finding("label-mismatch", "error", message, fix)
