"""The files of whatever is audited: a wheel, a library, a folder or an installed package."""

import errno
import importlib.util
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from email.message import Message
from email.parser import BytesHeaderParser
from importlib import metadata
from pathlib import Path

from packaging.tags import Tag, parse_tag
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from llmkern.audit import elf, unzip
from llmkern.audit.findings import printable
from llmkern.runtime.errors import MalformedError, RequestError
from llmkern.runtime.installed import distribution_of

_MAX_HEADER_BYTES = 1 << 20
_NO_ROOM = errno.ENOSPC, errno.EDQUOT


@dataclass(frozen=True)
class Contents:
    root: Path
    files: list[Path]
    tags: frozenset[Tag] = frozenset()  # Its wheel's.
    version: str = ""
    requirements: tuple[str, ...] = ()  # The names of the distributions that it always installs.

    @property
    def platforms(self) -> list[str]:
        return sorted({tag.platform for tag in self.tags})

    def name(self, file: Path) -> str:
        return str(file.relative_to(self.root))


@contextmanager
def opened(what: str | Path) -> Iterator[Contents]:
    path = Path(what)
    if path.is_dir():
        yield _folder(path.resolve())
    elif not path.is_file():
        yield _installed(str(what))
    elif elf.is_elf(path):
        yield Contents(path.parent, [path])
    else:
        with unpacked(path) as contents:
            yield contents


@contextmanager
def unpacked(wheel: Path) -> Iterator[Contents]:
    """The wheel's files, in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="llmkern-") as temporary:
        root = Path(temporary)
        try:
            unzip.extract(wheel, root)
        except unzip.ERRORS as error:  # type: ignore[misc]  # isal's is declared amiss.
            if isinstance(error, OSError) and error.errno in _NO_ROOM:
                raise RequestError(
                    f"There is no room to unpack {wheel.name} in {root.parent}.",
                    fix="Set TMPDIR to a folder on a larger disk.",
                ) from error
            problem = f"Cannot read {wheel} as a wheel: {str(error) or 'it is cut short'}"
            raise MalformedError(
                f"{printable(problem)}. Check that it is one, and whole."
            ) from error
        contents = _folder(root)
        # Installers go by the file's name, and some projects rename a wheel after building it.
        with suppress(InvalidWheelFilename):
            _, version, _, tags = parse_wheel_filename(wheel.name)
            contents = replace(contents, tags=tags, version=str(version))
        yield contents


def _folder(folder: Path) -> Contents:
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    files = sorted(file for file in found if file.is_file() and not file.is_symlink())
    top, root = folder, folder
    while (root / "__init__.py").is_file() and root != root.parent:
        top, root = root, root.parent
    infos = [distribution_of(top)] if root != folder else list(folder.glob("*.dist-info"))
    return _described(root, files, infos[0] if len(infos) == 1 else None)


def _installed(name: str) -> Contents:
    with suppress(metadata.PackageNotFoundError, ValueError):
        distribution = metadata.distribution(name)
        root = Path(str(distribution.locate_file("")))
        listed = [root / file for file in distribution.files or () if ".." not in file.parts]
        # An editable install lists none of its code.
        if any(file.name == "__init__.py" for file in listed) or not name.isidentifier():
            info = next((file.parent for file in listed if file.name == "WHEEL"), root)
            return _described(root, sorted(filter(Path.is_file, listed)), info)
    # Looking for a top-level package imports nothing.
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    if spec and spec.origin and spec.submodule_search_locations:
        return _folder(Path(spec.origin).parent)
    raise RequestError(
        f"{name!r} is not a file, a folder or an installed package.",
        fix="Give a wheel, a shared library, a package's folder, or a name that `pip list` shows.",
    )


def _described(root: Path, files: list[Path], dist_info: Path | None) -> Contents:
    if dist_info is None:
        return Contents(root, files)
    about = _headers(dist_info / "METADATA")
    required = (str(line) for line in about.get_all("Requires-Dist", []))
    names = (re.match(r"[\w.-]+", line) for line in required if "extra" not in line)
    tags: frozenset[Tag] = frozenset()
    for line in _headers(dist_info / "WHEEL").get_all("Tag", []):
        with suppress(ValueError):
            tags |= parse_tag(str(line).strip())
    version = str(about.get("Version", ""))
    return Contents(root, files, tags, version, tuple(name[0].lower() for name in names if name))


def _headers(file: Path) -> Message:
    with suppress(OSError), file.open("rb") as stream:
        return BytesHeaderParser().parsebytes(stream.read(_MAX_HEADER_BYTES))
    return Message()
