"""The table of builders."""

from collections.abc import Callable
from pathlib import Path

from llmkern.build.builder import Builder, Options
from llmkern.build.matrix_builder import MatrixBuilder
from llmkern.project.request import Request
from llmkern.runtime.errors import RequestError
from llmkern.runtime.sources import MATRIX_FILE

# By the file that marks its kind of project. The first that fits a folder builds it.
BUILDERS: dict[str, Callable[[Path, Request, Options], Builder]] = {
    MATRIX_FILE: MatrixBuilder.plan,
}


def builder_for(root: Path, request: Request, options: Options) -> Builder:
    for marker, plan in BUILDERS.items():
        if (root / marker).exists():
            return plan(root, request, options)
    raise RequestError(
        f"{root} has no {' or '.join(BUILDERS)}.", fix="`llmkern init` starts a project."
    )
