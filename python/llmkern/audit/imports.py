"""Which of its own modules a package loads, and which it imports without containing them."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path

from llmkern.audit import statements
from llmkern.audit.contents import Contents
from llmkern.audit.findings import Finding
from llmkern.audit.module_tree import ModuleTree
from llmkern.audit.statements import Guard, Import
from llmkern.runtime.manifest import BUILDABLE_FILE

# Registries and lazy loaders name their modules and libraries in strings like these.
_NAME_IN_STRING = re.compile(rb"""["']([\w./:*-]{1,200})["']""")
_ENTRY_POINT = re.compile(r"=\s*([\w.]+)")


class Imports:
    """A module is known by its path without any suffix, and a package by its `__init__`."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._tree = ModuleTree(contents.root)
        self._sources = {_module(file): file for file in contents.files if file.suffix == ".py"}
        self._skimmed = cache(lambda file: statements.skim(statements.read(file) or b""))
        self._parsed = cache(_parsed)
        self._strings = cache(_strings)

    def dangling(self) -> Iterator[Finding]:
        # A project that builds with llmkern can mend each one, so there they all count.
        every_module = any(file.name == BUILDABLE_FILE for file in self._contents.files)
        for file in self._sources.values():
            is_small = file.stat().st_size <= statements.MAX_MODULE_BYTES
            if is_small and not any(self._missing(file, node) for node in self._skimmed(file)):
                continue
            if (imports := self._parsed(file)) is None:
                message = (
                    "is too large or not valid for this Python, so its imports were not checked"
                )
                yield Finding("unread-module", "note", message, path=self._contents.name(file))
            for node, guard in imports or ():
                if guard != Guard.EXPECTED:
                    for name in self._missing(file, node):
                        yield self._finding(file, name, node.lineno, guard, every_module)

    def loads(self, file: Path) -> bool:
        """Whether importing the package, or calling its functions, is seen to lead to `file`."""
        module = _module(file)
        if file.suffix == ".py":
            return module in self._perhaps_loaded and module in self._loaded
        is_public = file.parent == self._contents.root and not file.name.startswith(("_", "lib"))
        return (
            is_public
            or module in self._loaded
            or not self._words.isdisjoint([module.name, module.name.removeprefix("lib")])
        )

    def is_imported(self, file: Path) -> bool:
        """Whether any module at all imports `file`, and would fail without it."""
        return any(
            _module(file).name.encode() in (statements.read(source) or b"")
            and _module(file) in self._targets(source, self._unguarded(source))
            for source in self._sources.values()
        )

    def _missing(self, file: Path, node: Import) -> tuple[str, ...]:
        return self._tree.missing(file.parent, node)

    def _finding(self, file: Path, name: str, line: int, guard: Guard, every: bool) -> Finding:
        message = f"imports {name} on line {line}, which the package does not contain"
        fix, path = "Ship that module, or guard the import with `try`.", self._contents.name(file)
        if guard == Guard.PLATFORM:
            message += ". It does so only after a test of the platform or of a version"
            return Finding("dangling-import", "note", message, path=path)
        if every or (guard == Guard.NONE and self.loads(file)):
            return Finding("dangling-import", "error", message, fix, path)
        message += ". Nothing else in the package leads to that line"
        return Finding("dangling-import", "warning", message, fix, path)

    @cached_property
    def _perhaps_loaded(self) -> set[Path]:
        """More than `_loaded`, and much quicker to find."""
        return self._reached(self._skimmed)

    @cached_property
    def _loaded(self) -> set[Path]:
        return self._reached(self._unguarded)

    @cached_property
    def _words(self) -> set[str]:
        files = (file for module, file in self._sources.items() if module in self._loaded)
        return {
            w for file in files for text in self._strings(file) for w in re.split("[./*]", text)
        }

    def _reached(self, imports_of: Callable[[Path], Iterable[Import]]) -> set[Path]:
        root = self._contents.root
        reached = {module for module in self._sources if self._tree.is_outermost(module)}
        for listing in (file for file in self._contents.files if file.name == "entry_points.txt"):
            for name in _ENTRY_POINT.findall(listing.read_text(errors="replace")):
                reached.update(self._tree.on_the_way(root, name))
        pending = list(reached)
        while pending:
            if file := self._sources.get(pending.pop()):
                found = self._targets(file, imports_of(file))
                for text in self._strings(file) if _imports_by_name(file) else self._dotted(file):
                    found.update(self._tree.named(file.parent, text))
                pending += found - reached
                reached |= found
        return reached

    def _dotted(self, file: Path) -> list[str]:
        return [text for text in self._strings(file) if "." in text]

    def _unguarded(self, file: Path) -> list[Import]:
        return [node for node, guard in self._parsed(file) or () if guard == Guard.NONE]

    def _targets(self, file: Path, nodes: Iterable[Import]) -> set[Path]:
        return {module for node in nodes for module in self._tree.imported(file.parent, node)}


def _module(file: Path) -> Path:
    return file.parent / file.name.partition(".")[0]


def _parsed(file: Path) -> list[tuple[Import, Guard]] | None:
    return None if (source := statements.read(file)) is None else statements.guarded_imports(source)


def _imports_by_name(file: Path) -> bool:
    source = statements.read(file) or b""
    return any(word in source for word in (b"import_module", b"__import__", b"Lazy"))


def _strings(file: Path) -> set[str]:
    return {text.decode() for text in _NAME_IN_STRING.findall(statements.read(file) or b"")}
