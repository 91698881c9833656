"""The distributions in this Python environment, and the libraries that each one installed."""

import csv
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from llmkern.runtime.installed import distribution_of

_LIBRARY = re.compile(r"\.so(?:\.\d+)*$")
_PACKAGE = re.compile(r"^(\w+)/__init__\.py,", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class Distribution:
    name: str  # Canonical, such as nvidia-nccl-cu12.
    version: str
    packages: tuple[str, ...]  # What Python imports of it.
    libraries: Mapping[Path, int | None]  # With the size that each had when it was installed.
    _metadata: metadata.Distribution

    @staticmethod
    def of(package: Path) -> "Distribution | None":
        """Whichever installed the package in that folder."""
        return _read(info) if (info := distribution_of(package)) else None

    @staticmethod
    def unknown(package: str) -> "Distribution":
        """Stands in where no installer has left a record."""
        return Distribution(package, "", (package,), {}, metadata.Distribution.at(os.devnull))

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()

    def has_lost_files(self) -> bool:
        rows = csv.reader((self._metadata.read_text("RECORD") or "").splitlines())
        files = (str(self._metadata.locate_file(row[0])) for row in rows if row)
        return not all(file.endswith(".pyc") or Path(file).exists() for file in files)

    @property
    def pip(self) -> str:
        """The command that installed it, which is then known to be there."""
        return "uv pip" if self._metadata.read_text("INSTALLER") in ("uv", "uv\n") else "pip"

    @property
    def source(self) -> str | None:
        """The folder or repository that it was built from, if it was."""
        return _source(self._metadata)

    def requirement_on(self, name: str) -> Requirement | None:
        """What it asks of that distribution, leaving aside what only its extras ask."""
        return next((r for r in self._requirements if canonicalize_name(r.name) == name), None)

    def unmet_by(self, other: "Distribution") -> Requirement | None:
        wanted = self.requirement_on(other.name)
        with suppress(InvalidVersion):
            if wanted and not wanted.specifier.contains(other.version, prereleases=True):
                return wanted
        return None

    @cached_property
    def _requirements(self) -> list[Requirement]:
        requirements = []
        for line in self._metadata.requires or ():
            with suppress(ValueError, KeyError):
                wanted = Requirement(line)
                if not wanted.marker or wanted.marker.evaluate({"extra": ""}):
                    requirements.append(wanted)
        return requirements


class Distributions:
    """Those with compiled libraries. Of two with one name, Python sees the first on its path."""

    def __init__(self) -> None:
        self.by_name: dict[str, Distribution] = {}
        self.owners: dict[Path, list[Distribution]] = {}
        seen = set()
        for info in _metadata_folders():
            name = _name(info)
            if name not in seen and (found := _read(info)) and found.libraries:
                self.by_name[name] = found
                for library in found.libraries:
                    self.owners.setdefault(library, []).append(found)
            seen.add(name)

    def __iter__(self) -> Iterator[Distribution]:
        return iter(self.by_name.values())

    def owners_of(self, file: Path) -> list[Distribution]:
        return self.owners.get(Path(os.path.normpath(file)), [])

    @cached_property
    def files(self) -> dict[str, Path]:
        """Each library by its name, whether or not it is still there."""
        return {library.name: library for library in reversed(self.owners)}


def _metadata_folders() -> Iterator[Path]:
    for entry in sys.path:
        yield from sorted(Path(entry).resolve().glob("*.*-info"))


def _name(info: Path) -> str:
    return canonicalize_name(info.stem.partition("-")[0])


def _read(info: Path) -> Distribution | None:
    found, name = metadata.Distribution.at(info), _name(info)
    try:
        # `Distribution.files` would make an object of each of the environment's 50,000 files.
        record = found.read_text("RECORD") or ""
        rows = csv.reader(line for line in record.splitlines() if ".so" in line)
        libraries = {
            Path(os.path.normpath(info.parent / row[0])): int(row[-1])
            if row[-1].isdigit()
            else None
            for row in rows
            if _LIBRARY.search(row[0])
        }
        packages = _PACKAGE.findall(record)
        if not (libraries or packages) and (_source(found) or not record):
            # An editable install lists none of its code, and a system's package lists nothing.
            packages = (found.read_text("top_level.txt") or name.replace("-", "_")).split()
            libraries = dict.fromkeys(file for p in packages for file in _libraries_in(p))
        # Parsing each METADATA for its version would take longer than all the rest.
        version = info.stem.partition("-")[2].partition("-")[0] or found.version
        return Distribution(name, version, tuple(packages), libraries, found)
    except (OSError, ValueError, csv.Error):
        return None  # `pip check` is the tool for damaged metadata.


def _libraries_in(package: str) -> Iterator[Path]:
    # Looking for a top-level package imports nothing.
    if spec := package.isidentifier() and importlib.util.find_spec(package):
        for folder in spec.submodule_search_locations or ():
            yield from Path(folder).resolve().rglob("*.so")
        if spec.origin and _LIBRARY.search(spec.origin):
            yield Path(spec.origin).resolve()


def _source(distribution: metadata.Distribution) -> str | None:
    match json.loads(distribution.read_text("direct_url.json") or "{}"):
        case {"url": str(url), "vcs_info": {"vcs": "git", "commit_id": str(commit)}}:
            return f"git+{url}@{commit}"
        case {"url": str(url), "dir_info": _}:
            return unquote(urlparse(url).path)
    return None
