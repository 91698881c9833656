"""What a project's files say about building it. Nothing of the project is run."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from packaging.metadata import parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from pydantic import BaseModel, Field, ValidationError

from llmkern.build.extension.snapshot import files_of
from llmkern.runtime.errors import MalformedError, RequestError
from llmkern.toolchain.toml_file import read_toml

_BUILD_FILES = "setup.py", "pyproject.toml", "CMakeLists.txt"
_INCLUDES_TORCH = r'#\s*include\s*[<"](torch|ATen|c10)/'
_SUFFIXES = ".cu", ".cuh", ".cc", ".cpp", ".cxx", ".h", ".hpp"
_USES_TORCH = re.compile(r"^\s*(import|from) torch\b|(?i:find_package)\(\s*Torch\b", re.M)
_NAME = re.compile(r"""(?:^\s*|setup\()(?:name|PACKAGE_NAME)\s*=\s*["']([\w.-]+)["']""", re.M)
# A variable that is read, or an option of CMake, that is about CUDA and holds no place or list.
_SWITCH = re.compile(
    r"""(?:(?:environ\[|environ\.get\(|getenv\()\s*["']|(?i:option)\s*\(\s*)"""
    r"(?!\w*(?:HOME|PATH|ROOT|DIR|ARCH|FLAGS))(\w*(?:CUDA|GPU)\w*)"
)
_REPOSITORY = re.compile(r"https://git(?:hub|lab)\.com/[\w.-]+/[\w.-]+")


class _BuildSystem(BaseModel):
    requires: list[str] = []
    backend: str = Field("setuptools.build_meta:__legacy__", alias="build-backend")
    backend_path: list[str] = Field([], alias="backend-path")


class _Project(BaseModel):
    name: str = ""
    version: str = ""
    dependencies: list[str] = []
    pythons: str = Field("", alias="requires-python")


class _Pyproject(BaseModel):
    system: _BuildSystem = Field({}, alias="build-system", validate_default=True)
    project: _Project = Field({}, validate_default=True)

    @classmethod
    def read(cls, file: Path) -> _Pyproject:
        try:
            return cls.model_validate(read_toml(file) if file.exists() else {})
        except ValidationError as error:
            first = error.errors()[0]
            raise MalformedError(
                f"{file} has a wrong {'.'.join(map(str, first['loc']))}: {first['msg']}.",
                fix="Correct it. pip would refuse it too.",
            ) from None


@dataclass(frozen=True)
class Recipe:
    root: Path
    name: str  # Its backend has the last word.
    version: str
    backend: str
    backend_path: Sequence[str]
    build_requires: Sequence[str]
    build_files: str  # The text of setup.py and its like.
    uses_torch: bool
    torches: SpecifierSet  # Those that it says it runs with.
    pythons: SpecifierSet
    repository: str
    is_sdist: bool

    @classmethod
    def read(cls, root: Path) -> Recipe:
        table = _Pyproject.read(root / "pyproject.toml")
        system, stated = table.system, table.project
        # An sdist holds the metadata that setup.py gave when it was made.
        metadata = parse_email(_text(root / "PKG-INFO"))[0]
        build_files = "\n".join(_text(root / name) for name in _BUILD_FILES)
        script = _text(root / "setup.py")
        guess = _NAME.search(script.rpartition("\nsetup(")[2])
        name = stated.name or metadata.get("name") or (guess[1] if guess else root.name)
        urls = [metadata.get("home_page", ""), *metadata.get("project_urls", {}).values()]
        needs = stated.dependencies or metadata.get("requires_dist", ())
        recipe = cls(
            root=root,
            name=canonicalize_name(name),
            version=stated.version or metadata.get("version", ""),
            backend=system.backend,
            backend_path=system.backend_path,
            build_requires=system.requires,
            build_files=build_files,
            uses_torch=bool(
                on_torch(system.requires)
                or _USES_TORCH.search(build_files)
                # setup.py may leave the import to a module of its own.
                or ("torch" in script and _any_holds(root, _SUFFIXES, _INCLUDES_TORCH))
            ),
            torches=SpecifierSet(",".join(str(r.specifier) for r in on_torch(needs))),
            pythons=_pythons(stated.pythons or metadata.get("requires_python", "")),
            repository="".join(_REPOSITORY.findall(" ".join(urls))[:1]),
            is_sdist=bool(metadata.get("name")),
        )
        if not holds_cuda(root):
            raise RequestError(f"{recipe} holds no CUDA source.", fix=recipe.fix_for_lost_sources)
        return recipe

    @property
    def uses_setuptools(self) -> bool:
        return self.backend.startswith("setuptools.")

    @property
    def cuda_switches(self) -> list[str]:
        return sorted(set(_SWITCH.findall(self.build_files)))

    @property
    def fix_for_lost_sources(self) -> str:
        if self.is_sdist:
            url = self.repository or "URL"
            return (
                "Its sdist may have been published without them. Build from its repository, at "
                f"this release's tag: llmkern build git+{url}@v{self.version}"
            )
        if (self.root / ".gitmodules").exists():
            return f"Run `git submodule update --init --recursive` in {self.root}."
        return "Check that the folder is the whole project. With no CUDA, `pip wheel` builds it."

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()


def holds_cuda(root: Path) -> bool:
    by_name = any({".cu", ".cuh"} & {*file.suffixes} for file in files_of(root))
    return by_name or _any_holds(root, _SUFFIXES, "__global__")


def on_torch(requirements: Iterable[str]) -> list[Requirement]:
    """Those of `requirements` that ask for torch, on this machine and with no extra."""
    found = []
    for text in requirements:
        with suppress(InvalidRequirement):
            needed = Requirement(text)
            if needed.name.lower() == "torch" and (not needed.marker or needed.marker.evaluate()):
                found.append(needed)
    return found


def _pythons(stated: str) -> SpecifierSet:
    """Old releases state the likes of >=3.6.*, which pip passes over too."""
    try:
        return SpecifierSet(stated)
    except InvalidSpecifier:
        return SpecifierSet()


def _text(file: Path) -> str:
    return file.read_text("utf-8-sig", errors="replace") if file.is_file() else ""


def _any_holds(root: Path, suffixes: Sequence[str], pattern: str) -> bool:
    return any(
        re.search(pattern, _text(file)) for file in files_of(root) if file.suffix in suffixes
    )
