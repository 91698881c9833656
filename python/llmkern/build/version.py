"""What setuptools-scm would get wrong in silence about a project's version."""

import os
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

PRETEND = "SETUPTOOLS_SCM_PRETEND_VERSION"
_OVERRIDES = "SETUPTOOLS_SCM_OVERRIDES"


@dataclass(frozen=True)
class History:
    environment: dict[str, str] = field(default_factory=dict)  # For setuptools-scm.
    note: str = ""  # Why the version is not a tag's.
    mark: str = ""  # Ends the version, since pip shows no note.


def history_of(root: Path) -> History:
    if (root / "PKG-INFO").exists() or any(name.startswith(PRETEND) for name in os.environ):
        return History()
    is_top = (root / ".git").exists()
    # A project that merely lies in a repository's folder has nothing to do with its tags.
    if not _git(root, "ls-files", "pyproject.toml") and not (is_top and _git(root, "version")):
        if is_top or (not shutil.which("git") and any((p / ".git").exists() for p in root.parents)):
            return _unknown("git is not installed", "Install it", "nogit")
        if (root / ".git_archival.txt").exists():
            return History()
        return _unknown("git does not track this project", "Commit and tag it")
    if not _git(root, "rev-parse", "--git-dir"):
        return _unknown("git cannot read this repository", "See what `git status` says", "nogit")
    if _git(root, "describe", "--tags", "--match", "*[0-9]*"):
        search = {_OVERRIDES: "{search_parent_directories = true}"}
        return History({} if is_top or _OVERRIDES in os.environ else search)
    if _git(root, "rev-parse", "--is-shallow-repository") == "true":
        return _unknown("this clone is shallow", "Run `git fetch --unshallow --tags`", "shallow")
    return _unknown("the repository has no tag", "Tag a commit, as with `git tag v1.0`")


def _unknown(why: str, fix: str, mark: str = "") -> History:
    return History(
        note=f"no tag stands behind it, since {why}. {fix}, or set {PRETEND}.", mark=mark
    )


def _git(root: Path, *arguments: str) -> str:
    if not shutil.which("git"):
        return ""
    result = subprocess.run(["git", *arguments], cwd=root, capture_output=True)
    return os.fsdecode(result.stdout).strip()
