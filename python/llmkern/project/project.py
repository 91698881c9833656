"""A project: a folder with a matrix file, kernel sources and a Python package."""

from __future__ import annotations

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from llmkern.project.matrix import Matrix
from llmkern.runtime import sources
from llmkern.runtime.errors import MatrixError, RequestError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SCHEMA = 1
MAX_TOML_BYTES = 1 << 20


@dataclass(frozen=True)
class Project:
    root: Path
    matrix: Matrix

    @classmethod
    def at(cls, root: Path) -> Project:
        path = root / sources.MATRIX_FILE
        matrix = read_matrix(path)
        for name, kernel in matrix.kernels.items():
            for source in kernel.sources:
                if not (root / source.file).is_file():
                    raise MatrixError(
                        f"{path}: kernels.{name} lists {source.file}, which does not exist.",
                        fix="Check the path and its letter case. It starts at the file's folder.",
                    )
        return cls(root.absolute(), matrix)

    @classmethod
    def of_package(cls, package: str) -> Project:
        return cls.at(root_of_package(package))

    @classmethod
    def here(cls) -> Project:
        """The project that the current folder is in, or else llmkern's own sources."""
        for folder in (Path.cwd(), *Path.cwd().parents):
            if (folder / sources.MATRIX_FILE).exists():
                return cls.at(folder)
        return cls.of_package("llmkern")

    @property
    def package(self) -> str:
        return self.matrix.package

    @property
    def llmkern_root(self) -> Path:
        """The sources of the llmkern whose calling convention the project is compiled against."""
        return self.root if self.package == "llmkern" else root_of_package("llmkern")

    @property
    def is_carried(self) -> bool:
        """Whether these are the sources inside an installed package."""
        return self.root.name == sources.CARRIED_FOLDER


def root_of_package(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec and spec.origin and (root := sources.root_of(Path(spec.origin).parent)):
        return root
    raise RequestError(
        f"The kernel sources of {package} are not installed.",
        fix=f"Run `pip install -e .` in its checkout, or import {package} from there.",
    )


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise MatrixError(f"{path} is over the limit of 1 MiB.", fix="Check that it is TOML.")
        # Floats stay text, so that an unquoted 12.10 is not 12.1.
        return tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=str)
    except OSError as error:
        raise MatrixError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise MatrixError(f"{path} is not UTF-8 text.", fix="Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise MatrixError(
            f"{path} is not valid TOML: {error}.",
            fix='Put text in straight quotes, like "90a", and write paths with forward slashes.',
        ) from error


def read_matrix(path: Path) -> Matrix:
    table = read_toml(path)
    for key in [key for key in table if key.lower() == "schema"]:
        if str(schema := table.pop(key)) != str(SCHEMA):
            raise MatrixError(
                f"{path} has schema {schema}, and this llmkern reads schema {SCHEMA}.",
                fix="Upgrade llmkern.",
            )
    try:
        return Matrix.model_validate(table)
    except ValidationError as error:
        # min_cuda stands for every SM, so one mistake there is reported many times.
        problems = {
            problem["msg"].removeprefix("Value error, "): _place(problem["loc"])
            for problem in reversed(error.errors())
        }
        lines = [f"  {place}: {message}" for message, place in reversed(problems.items())]
        raise MatrixError(
            "\n".join([f"{path} has a mistake:", *lines]),
            fix="Correct it there. llmkern's docs/matrix.md describes every key.",
        ) from None


def _place(location: tuple[int | str, ...]) -> str:
    steps = (f" #{step + 1}" if isinstance(step, int) else f".{step}" for step in location)
    return "".join(steps).lstrip(".") or "at the top"
