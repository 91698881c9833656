"""A copy of the project to build in, since builds write into their source folder."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from llmkern.toolchain import cache

# What earlier builds left. A backend would take it to be up to date, or pack it.
_STALE_FILE = re.compile(r".*\.(pyc|whl|cpython-\d+[\w-]*\.so)")
_STALE_FOLDER = re.compile(r"__pycache__|_skbuild|\.git|\.tox|\.partial-\w+")
_OUTPUT_OF_BUILD = re.compile(r"CMakeCache\.txt|(temp|lib|bdist)\.linux-.*")


def files_of(root: Path) -> Iterator[Path]:
    """The project's files and links, without environments and the output of builds."""
    for parent, folders, files in os.walk(root):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        folders[:] = sorted(name for name in folders if not _is_output(Path(parent, name)))
        names = (name for name in sorted(files + links) if not _STALE_FILE.fullmatch(name))
        yield from (Path(parent, name) for name in names)


def _is_output(folder: Path) -> bool:
    if _STALE_FOLDER.fullmatch(folder.name) or folder == cache.root():
        return True
    if (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists():
        return True
    return folder.name == "build" and any(_OUTPUT_OF_BUILD.match(f.name) for f in folder.iterdir())


def copy(root: Path, target: Path) -> Path:
    """Copy the project at `root` into the new folder `target`, and return its root there.

    A project in a subfolder of a repository may use the rest of it, or take its version from git.
    """
    top, tracked = _repository(root)
    for file in {*files_of(root), *tracked}:
        (copied := target / file.relative_to(top)).parent.mkdir(parents=True, exist_ok=True)
        if file.is_symlink():
            inside = file.resolve().is_relative_to(top) and not file.readlink().is_absolute()
            copied.symlink_to(file.readlink() if inside else file.resolve())
        elif file.is_file():
            shutil.copy2(file, copied)
            copied.chmod(copied.stat().st_mode | 0o200)
    if (top / ".git").is_dir():
        shutil.copytree(top / ".git", target / ".git", symlinks=True, copy_function=_copy_of_git)
    elif (top / ".git").is_file():
        shutil.copy(top / ".git", target)
    return target / root.relative_to(top)


def _repository(root: Path) -> tuple[Path, list[Path]]:
    """The root and the files of the repository that tracks the project, or else `root` and none."""

    def git(folder: Path, *words: str) -> str:
        done = subprocess.run(["git", "-C", folder, *words], capture_output=True, check=False)
        return os.fsdecode(done.stdout)

    if not (shutil.which("git") and git(root, "ls-files", "setup.py", "pyproject.toml")):
        return root, []
    top = Path(git(root, "rev-parse", "--show-toplevel").removesuffix("\n"))
    names = git(top, "ls-files", "-z", "--recurse-submodules").split("\0")
    return top, [top / name for name in names if name]


def _copy_of_git(source: str, target: str) -> None:
    """git never changes an object, so a link to one is as good as a copy."""
    if "objects" in Path(source).parts:
        try:
            return os.link(source, target)
        except OSError:
            pass
    shutil.copy2(source, target)
    return None
