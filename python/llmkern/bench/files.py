"""The files that a run leaves."""

import json
import tempfile
from pathlib import Path

from llmkern.bench.report import Json
from llmkern.runtime.errors import RequestError


def check_writable(*paths: Path | None) -> None:
    """Before the run, so that a slip in a name does not cost its results."""
    for path in filter(None, paths):
        if path.exists() and not path.is_file():
            raise RequestError(f"{path} is not a regular file.", fix="Give a file's name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def save(report: Json, path: Path) -> None:
    """A run that is killed leaves the last whole report."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(report, indent=2) + "\n")
    partial.replace(path)


def load(path: Path) -> Json:
    fix = "Name a file that `llmkern bench --save` wrote."
    try:
        report = json.loads(path.read_bytes())
    except ValueError as error:
        raise RequestError(f"{path} is not JSON: {error}.", fix=fix) from None
    if not (isinstance(report, dict) and {"ceilings", "groups"} <= report.keys()):
        raise RequestError(f"{path} holds no benchmark's results.", fix=fix)
    return report
