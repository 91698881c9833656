"""Noticing a file that is saved while it is being built from, even if the edit is undone."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from llmkern.runtime.errors import BuildError
from llmkern.runtime.inputs import files_under
from llmkern.toolchain import display

T = TypeVar("T")
_ATTEMPTS = 4


class SourceChanged(BuildError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} changed during the build.", fix="Build again once nothing writes to it."
        )


class Watch:
    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._stamps: dict[Path, object] = {}
        self.add(paths)

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path not in self._stamps:
                self._stamps[path] = _stamp(path)

    def changed(self) -> Path | None:
        return next((path for path, stamp in self._stamps.items() if _stamp(path) != stamp), None)

    def require_unchanged(self) -> None:
        if path := self.changed():
            raise SourceChanged(path)


def until_steady(attempt: Callable[[Watch], T]) -> T:
    """The result of a call to `attempt` during which nothing that it watched has changed."""

    def watched() -> T:
        watch = Watch()
        try:
            result = attempt(watch)
        except (BuildError, OSError):
            watch.require_unchanged()  # A half-saved file may be why.
            raise
        watch.require_unchanged()
        return result

    for _ in range(_ATTEMPTS - 1):
        try:
            return watched()
        except SourceChanged as error:
            display.say(f"{error.message} Starting again.")
    return watched()


def _stamp(path: Path) -> object:
    try:
        if path.is_dir():
            return list(files_under(path))
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
