"""Where the compiler looks for a unit's headers.

ccache and the compiler's dependency files know only the headers that were found last time, and miss
a new one that now comes first. So this follows every `#include`, whatever `#if` it stands under, to
every place where it could be found. Paths are as the compiler sees them from the build folder.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

_INCLUDE = re.compile(
    rb"""(?: ^(?:\xef\xbb\xbf|[ \t]|/\*.*?\*/)* \#[ \t]*(?:include(?:_next)?|import)\b
           | __has_include(?:_next)?\s*\( )
         (?:\s|\\|/\*.*?\*/)* (?:["<]([^">\n\0]+)[">])?""",
    re.M | re.X,
)
_PATH_OPTION = re.compile(
    r"(?:(-I|-isystem|-iquote|-idirafter|--include-path|--system-include)"
    r"|-include|-imacros|--pre-include|--options-file|-optf)=?(.*)"
)
_FOR_HOST = re.compile(r"(?:-Xcompiler|--compiler-options)=?")


def paths_in(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The folders that a compiler's arguments have it search, and the files that they name."""
    folders, files = list[str](), list[str]()
    words = (
        word.strip("'\"")
        for argument in arguments
        for word in (
            re.findall(r"[^\s,]+", _FOR_HOST.sub("", argument))
            if _FOR_HOST.match(argument)
            else [argument]
        )
    )
    for word in words:
        if option := _PATH_OPTION.fullmatch(word):
            (folders if option[1] else files).extend((option[2] or next(words, "")).split(","))
    return folders, files


class Search:
    """Reads each file once, however many units include it."""

    def __init__(self, folder: Path, is_tool: Callable[[str], bool]) -> None:
        self._folder, self._is_tool = folder, is_tool
        self._named: dict[str, list[str]] = {}
        self._identities: dict[str, str | None] = {}

    def places(self, source: str, arguments: Sequence[str]) -> list[str]:
        """Every path whose presence or content can matter to the unit. Some are absent."""
        folders, files = paths_in(arguments)
        searched = [self._relative(folder) for folder in folders if not self._is_tool(folder)]
        # The toolchain's own headers are not read here, and can include anything in these folders.
        places = dict.fromkeys(folder for folder in searched if folder != ".")
        queue = [self._relative(source)]
        queue += (_join(folder, file) for file in files for folder in (".", *searched))
        seen = set()
        for path in queue:
            places[path] = None
            if (identity := self._identity(path)) and identity not in seen:
                seen.add(identity)
                queue += (place for place in self._included_by(path, searched) if place != ".")
        return list(places)

    def _included_by(self, path: str, searched: Sequence[str]) -> Iterator[str]:
        if path not in self._named:
            self._named[path] = list(
                map(os.fsdecode, _INCLUDE.findall((self._folder / path).read_bytes()))
            )
        own = path.rpartition("/")[0] or "."
        for name in self._named[path]:
            # A name that comes from a macro can be anything in the file's folder.
            yield from (_join(folder, name) for folder in (own, *searched)) if name else [own]

    def _identity(self, path: str) -> str | None:
        """The same for all spellings of one file's path, and None where there is no file."""
        if path not in self._identities:
            file = self._folder / path
            self._identities[path] = (
                f"{file.parent.resolve()}/{file.name}" if file.is_file() else None
            )
        return self._identities[path]

    def _relative(self, path: str) -> str:
        full = self._folder / path
        return str(full.relative_to(self._folder) if full.is_relative_to(self._folder) else full)


def _join(folder: str, name: str) -> str:
    # `..` stays, since after a link it leads elsewhere than it reads.
    return name if folder == "." or name.startswith("/") else f"{folder}/{name}"
