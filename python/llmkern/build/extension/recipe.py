"""What a project's files say about building it. Nothing of the project is run."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from packaging.metadata import parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from llmkern.build.extension.snapshot import files_of
from llmkern.runtime.errors import RequestError
from llmkern.toolchain.toml_file import read_toml

_BUILD_FILES = "setup.py", "pyproject.toml", "CMakeLists.txt"
_INCLUDES_TORCH = r'#\s*include\s*[<"](torch|ATen|c10)/'
_SUFFIXES = ".cu", ".cuh", ".cc", ".cpp", ".cxx", ".h", ".hpp"
_USES_TORCH = re.compile(r"^\s*(import|from) torch\b|(?i:find_package)\(\s*Torch\b", re.M)
_NAME = re.compile(r"""(?:^\s*|setup\()(?:name|PACKAGE_NAME)\s*=\s*["']([\w.-]+)["']""", re.M)
_REPOSITORY = re.compile(r"https://git(?:hub|lab)\.com/[\w.-]+/[\w.-]+")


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
        table = read_toml(root / "pyproject.toml") if (root / "pyproject.toml").exists() else {}
        system, stated = table.get("build-system", {}), table.get("project", {})
        # An sdist holds the metadata that setup.py gave when it was made.
        metadata = parse_email(_text(root / "PKG-INFO"))[0]
        build_files = "\n".join(_text(root / name) for name in _BUILD_FILES)
        script = _text(root / "setup.py")
        guess = _NAME.search(script.rpartition("\nsetup(")[2])
        name = stated.get("name") or metadata.get("name") or (guess[1] if guess else root.name)
        urls = [metadata.get("home_page", ""), *metadata.get("project_urls", {}).values()]
        requires = system.get("requires", [])
        needs = stated.get("dependencies") or metadata.get("requires_dist", ())
        recipe = cls(
            root=root,
            name=canonicalize_name(name),
            version=str(stated.get("version") or metadata.get("version", "")),
            backend=system.get("build-backend", "setuptools.build_meta:__legacy__"),
            backend_path=system.get("backend-path", ()),
            build_requires=requires,
            build_files=build_files,
            uses_torch=bool(
                on_torch(requires)
                or _USES_TORCH.search(build_files)
                # setup.py may leave the import to a module of its own.
                or ("torch" in script and _any_holds(root, _SUFFIXES, _INCLUDES_TORCH))
            ),
            torches=SpecifierSet(",".join(str(r.specifier) for r in on_torch(needs))),
            pythons=SpecifierSet(
                stated.get("requires-python") or metadata.get("requires_python", "")
            ),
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


def _text(file: Path) -> str:
    return file.read_text("utf-8-sig", errors="replace") if file.is_file() else ""


def _any_holds(root: Path, suffixes: Sequence[str], pattern: str) -> bool:
    return any(
        re.search(pattern, _text(file)) for file in files_of(root) if file.suffix in suffixes
    )
