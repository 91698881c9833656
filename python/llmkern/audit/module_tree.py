"""The modules under a folder, as Python's import system would find them."""

import ast
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from llmkern.audit import statements
from llmkern.audit.statements import Import

_MODULE_FILE = re.compile(r"([^.]+)(?:\.pyc?|(?:\.[\w-]+)?\.(?:so|pyd))")
# What a package's __init__ does to supply modules, or names, that no file shows.
_SUPPLIES_MODULES = re.compile(
    rb"__path__\s*(?:\+?=[^=]|\.(?:append|extend|insert))|sys\.meta_path"
    rb"|sys\.modules(?:\[.*\]\s*=[^=]|\.(?:setdefault|update))"
)
_SUPPLIES_NAMES = re.compile(rb"import\s+\*|__getattr__|\b(?:globals|locals|vars|setattr|exec)\(")


class ModuleTree:
    def __init__(self, root: Path) -> None:
        self._root = root
        # A package makes the same few imports thousands of times.
        self._modules = cache(_modules_in)
        self._names = cache(_names_in)
        self._place = cache(self._find_place)
        self._lookup = cache(self._look_up)
        self.on_the_way = cache(self._on_the_way)

    def missing(self, folder: Path, node: Import) -> tuple[str, ...]:
        """What `node`, in a module of `folder`, imports in vain."""
        base = self._place(folder)[0]
        if isinstance(node, ast.Import):
            return tuple(filter(None, (self._lookup(base, alias.name)[0] for alias in node.names)))
        if not (module := self._source(folder, node)):
            return ()
        absent, reached = self._lookup(base, module)
        if reached and (names := self._names(reached, module)) is not None:
            return tuple(f"{module}.{a.name}" for a in node.names if a.name not in names)
        return (absent,) if absent else ()

    def imported(self, folder: Path, node: Import) -> Iterator[Path]:
        """The modules here that `node`, in a module of `folder`, loads."""
        source = f"{self._source(folder, node)}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            yield from self.on_the_way(self._place(folder)[0], source + alias.name)

    def named(self, folder: Path, text: str) -> list[Path]:
        """The modules that a string in a module of `folder` may stand for."""
        name = text.partition(":")[0].strip(".")
        first, dot, _ = name.partition(".")
        bases = [folder, *[self._place(folder)[0]] * bool(dot)]
        return [m for b in bases if first in self._modules(b) for m in self.on_the_way(b, name)]

    def is_outermost(self, module: Path) -> bool:
        """Whether users start from it: it lies in no package, or opens one that lies in none."""
        opens_package = module.name in ("__init__", "__main__")
        return module.parent == self._root or (
            opens_package and len(self._place(module.parent)[1]) == 1
        )

    def _source(self, folder: Path, node: ast.ImportFrom) -> str:
        package = self._place(folder)[1]
        if node.level > len(package):
            return ""
        start = package[: len(package) - node.level + 1] if node.level else ()
        return ".".join(filter(None, [*start, node.module]))

    def _on_the_way(self, base: Path, name: str) -> list[Path]:
        """Importing `a.b` loads `a/__init__`, and then `a/b` or `a/b/__init__`."""
        parts = name.split(".")
        folder = base if parts[0] in self._modules(base) else self._root
        found: list[Path] = []
        for part in parts:
            if part not in self._modules(folder):
                break
            folder /= part
            found += folder, folder / "__init__"
        return found

    def _find_place(self, folder: Path) -> tuple[Path, tuple[str, ...]]:
        """The folder that holds the outermost package around `folder`, and the way from there."""
        base = self._root
        for part in folder.relative_to(self._root).parts:
            if "__init__" in self._modules(base / part):
                return base, folder.relative_to(base).parts
            base /= part
        return self._root, ()

    def _look_up(self, base: Path, module: str) -> tuple[str | None, Path | None]:
        """The first part of `module` that is absent, or else its folder if it is our package."""
        parts = module.split(".")
        folder = base if (base / parts[0]).is_dir() else self._root
        owned = False  # Other distributions can add to a namespace, but not to a package.
        for depth, part in enumerate(parts, start=1):
            is_package = "__init__" in self._modules(folder / part)
            if self._modules(folder).get(part) and not is_package:
                return None, None
            folder /= part
            if not folder.is_dir():
                return ".".join(parts[:depth]) if owned else None, None
            if (init := _init_source(folder)) is None or _SUPPLIES_MODULES.search(init):
                return None, None
            owned |= is_package
        return None, folder if owned else None


def _modules_in(folder: Path) -> dict[str, bool]:
    """What can be imported from a folder, and whether a file of that name supplies it."""
    children = list(os.scandir(folder)) if folder.is_dir() else []
    files = (_MODULE_FILE.fullmatch(child.name) for child in children)
    folders = dict.fromkeys((child.name for child in children if child.is_dir()), False)
    return folders | {match[1]: True for match in files if match}


def _init_source(folder: Path) -> bytes | None:
    """Empty for a namespace; None if there is an `__init__` that cannot be read."""
    init = folder / "__init__.py"
    if init.is_file():
        return statements.read(init)
    return None if "__init__" in _modules_in(folder) else b""


def _names_in(folder: Path, package: str) -> set[str] | None:
    """The names that may be imported from a package, or None if there is no telling."""
    names = {"*", "__doc__", "__file__", "__name__", "__package__", "__path__", "__spec__"}
    names.update(_modules_in(folder))
    if not (init := folder / "__init__.py").is_file():
        return names
    if (module := statements.parse(init)) is None or _SUPPLIES_NAMES.search(init.read_bytes()):
        return None
    for node in ast.walk(module):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, Import):
            # `from . import x` needs x, and so cannot be what supplies it.
            source = (node.level, node.module) if isinstance(node, ast.ImportFrom) else None
            from_itself = source in ((1, None), (0, package))
            bound = (a.asname or ("" if from_itself else a.name.split(".")[0]) for a in node.names)
            names.update(bound)
    return names
