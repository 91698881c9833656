"""The import statements of a Python module, and the conditions under which each one runs."""

import ast
import re
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from pathlib import Path

MAX_MODULE_BYTES = 2 << 20  # A syntax tree takes over a hundred times its source's memory.

Import = ast.Import | ast.ImportFrom

_STATEMENT = re.compile(
    rb"[\n\r;:][ \t]*((?:from[ \t.]|import[ \t])(?:[^\n\r(#;\\]+|\\\r?\n)*"
    rb"(?:\((?:[\w\s,]+|#[^\n\r]*)*\)?)?)"
)
_CATCH_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
# A test of the operating system, the processor or a version. One of the GPU's maker is none.
_PLATFORM_TEST = re.compile(
    r"\bsys\.platform|\bplatform\.(?:system|machine|uname|python)|\bos\.(?:name|uname)|(?<!con)version"
    r"|(?<![a-z])(?:win(?:32|dows)?|darwin|mac(?:os)?|osx|linux|posix|aarch64|arm64|py\d+)(?![a-z])",
    re.IGNORECASE,
)
_ORDERINGS = ast.Lt, ast.LtE, ast.Gt, ast.GtE


class Guard(IntEnum):
    """What stands around an import. Of two, the greater counts."""

    NONE = 0
    SCRIPT = 1  # It runs only if the module is run as a program.
    PLATFORM = 2  # It runs only on some platforms or versions.
    EXPECTED = 3  # Its failure is expected, or it never runs.


def skim(source: bytes) -> list[Import]:
    """All imports, and perhaps some from strings, in a tenth of the time that `parse` takes."""
    found = _STATEMENT.findall(b"\n" + source.removeprefix(b"\xef\xbb\xbf"))
    return [node for node in map(_statement, found) if node]


@lru_cache(1 << 16)
def _statement(text: bytes) -> Import | None:
    module = _parse(text)
    return module.body[0] if module and isinstance(module.body[0], Import) else None


def read(file: Path) -> bytes | None:
    return file.read_bytes() if file.stat().st_size <= MAX_MODULE_BYTES else None


def parse(file: Path) -> ast.Module | None:
    return None if (source := read(file)) is None else _parse(source)


def _parse(source: bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as a bad escape in someone's string.
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def guarded_imports(source: bytes) -> list[tuple[Import, Guard]] | None:
    """In the order of their lines. None if this Python cannot parse the module."""
    if (module := _parse(source)) is None:
        return None
    lines = [number for number, line in enumerate(source.splitlines(), 1) if b"import" in line]
    return sorted(_walk(module, lines), key=lambda found: found[0].lineno)


def _walk(module: ast.Module, lines: list[int]) -> Iterator[tuple[Import, Guard]]:
    """`lines` are those that may hold an import. Most functions have none, and are passed over."""
    pending: list[tuple[list[ast.AST], Guard, bool]] = [(list(module.body), Guard.NONE, True)]
    for body, guard, at_top in pending:
        for node in body:
            if isinstance(node, Import):
                yield node, guard
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                # Its body runs when it is called, outside the `try` that defined it.
                inside = Guard.NONE if guard == Guard.EXPECTED else guard
                if bisect_left(lines, node.lineno) < bisect_right(lines, node.end_lineno or 0):
                    pending.append((list(node.body), inside, False))
            elif isinstance(node, ast.If):
                then, otherwise = _branch_guards(node.test, at_top)
                pending.append((list(node.body), max(guard, then), at_top))
                pending.append((list(node.orelse), max(guard, otherwise), at_top))
                if isinstance(node.body[-1], ast.Return):
                    guard = max(guard, otherwise)
            else:
                for part in ("body", "cases", "handlers", "orelse", "finalbody"):
                    if children := getattr(node, part, None):
                        expected = part == "body" and _catches_import_errors(node)
                        pending.append((children, Guard.EXPECTED if expected else guard, at_top))


def _branch_guards(test: ast.expr, at_top: bool) -> tuple[Guard, Guard]:
    parts = list(ast.walk(test))
    names = {_last_name(part) for part in parts}
    if _last_name(test) == "TYPE_CHECKING" or "find_spec" in names:
        return Guard.EXPECTED, Guard.NONE
    if "__name__" in names and at_top:
        return Guard.SCRIPT, Guard.NONE
    # Outside any function, there is little else to put in order than versions.
    if _PLATFORM_TEST.search(ast.unparse(test)) or (
        at_top and any(isinstance(part, _ORDERINGS) for part in parts)
    ):
        return Guard.PLATFORM, Guard.PLATFORM
    return Guard.NONE, Guard.NONE


def _catches_import_errors(node: ast.AST) -> bool:
    caught = [
        handler.type or ast.Name("BaseException") for handler in getattr(node, "handlers", ())
    ]
    for item in getattr(node, "items", ()):
        if isinstance(call := item.context_expr, ast.Call) and _last_name(call.func) == "suppress":
            caught += call.args
    return any(_last_name(part) in _CATCH_IMPORT_ERRORS for c in caught for part in ast.walk(c))


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)
