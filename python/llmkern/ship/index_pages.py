"""The pages of an index: one for each package in each folder, and the lists that lead there."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from urllib.parse import quote

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from llmkern.project.identifier import KERNEL_FREE, label_in

_GENERATOR = '<meta name="generator" content="llmkern index">'


@dataclass(frozen=True)
class Entry:
    file: str
    folder: str
    package: str
    sha256: str
    requires_python: str | None
    url: str | None  # Where the wheel is hosted, if not in the index.

    @property
    def path(self) -> Path:
        return Path(self.folder, self.package, self.file)

    @property
    def version(self) -> Version:
        return parse_wheel_filename(self.file)[1]


def is_folder_name(name: str) -> bool:
    return label_in(name) == name


def is_ours(page: Path) -> bool:
    return _GENERATOR.encode() in page.read_bytes()


def render(entries: Sequence[Entry]) -> dict[Path, str]:
    """Each page's text by its path, with a page before those that link to it."""
    folders = sorted({entry.folder for entry in entries})
    pages = {}
    for folder in folders:
        offered = offered_in(folder, entries)
        packages = sorted({entry.package for entry in offered})
        for package in packages:
            links = (_wheel_link(entry, folder) for entry in offered if entry.package == package)
            pages[Path(folder, package, "index.html")] = _page(f"{package} for {folder}", links)
        pages[Path(folder, "index.html")] = _page(folder, map(_folder_link, packages))
    title = "Each folder is a package index"
    return {**pages, Path("index.html"): _page(title, map(_folder_link, folders))}


def offered_in(folder: str, entries: Sequence[Entry]) -> list[Entry]:
    """A folder's wheels, oldest first, and the kernel-free ones of packages that have none there.

    One address then serves a wheel together with those that it needs and PyPI lacks.
    """
    offered = [entry for entry in entries if entry.folder == folder]
    present = {entry.package for entry in offered}
    offered += (e for e in entries if e.folder == KERNEL_FREE and e.package not in present)
    return sorted(offered, key=lambda entry: (entry.version, entry.file))


def _wheel_link(entry: Entry, folder: str) -> str:
    relative = entry.file if entry.folder == folder else f"../../{entry.path}"
    attributes = f'href="{escape(entry.url or quote(relative))}#sha256={entry.sha256}"'
    if entry.requires_python:
        attributes += f' data-requires-python="{escape(entry.requires_python)}"'
    return f"<a {attributes}>{escape(entry.file)}</a>"


def _folder_link(name: str) -> str:
    return f'<a href="{quote(name)}/">{escape(name)}</a>'


def _page(title: str, links: Iterable[str]) -> str:
    lines = [
        "<!DOCTYPE html>",
        '<html lang="en">',
        "<head>",
        '<meta charset="utf-8">',
        '<meta name="pypi:repository-version" content="1.0">',
        _GENERATOR,
        f"<title>{escape(title)}</title>",
        "</head>",
        "<body>",
        f"<h1>{escape(title)}</h1>",
        *(f"{link}<br>" for link in links),
        "</body>",
        "</html>",
    ]
    return "\n".join(lines) + "\n"
