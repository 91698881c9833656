"""From what the user typed to a folder: a folder itself, an sdist, a git URL or a requirement."""

import hashlib
import os
import re
import shutil
from pathlib import Path
from urllib.parse import parse_qs

from packaging.requirements import InvalidRequirement, Requirement
from unearth import Link

from llmkern.runtime.errors import RequestError
from llmkern.toolchain import cache, display, package_index
from llmkern.toolchain.process import open_log

_ARCHIVE = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|zip)([?#].*)?$", re.I)
_URL = re.compile(r"[a-z+]+://|[\w.-]+@[\w.-]+:", re.I)
# A repository's address, then a revision as pip or a web page has it, then pip's fragment.
_GIT = re.compile(r"(?:git\+)?((?:\w+://)?[^/]*/[^@#]*?)(?:(?:@|/tree/)([^#]+))?(?:#(.*))?")
_FORMS = "Give a folder, an sdist, a git URL, or a requirement like causal-conv1d==1.7.0."


def fetch(source: str) -> Path:
    """The folder that holds `source`. What has to be fetched or unpacked is kept in the cache."""
    source = source.strip()
    path = Path(os.path.expanduser(source))  # noqa: PTH111  # Path's raises for an unknown user.
    if source and os.path.isdir(path):  # noqa: PTH112  # Path's raises for a long name.
        return path.resolve()
    if source.lower().endswith(".whl"):
        raise RequestError(f"{source} is a wheel, which is built already.", fix=_FORMS)
    if _URL.match(source):
        return _unpacked(Link(source)) if _ARCHIVE.search(source) else _cloned(source)
    if os.path.isfile(path):  # noqa: PTH113
        if path.name in ("setup.py", "pyproject.toml"):
            return path.resolve().parent
        if not _ARCHIVE.search(path.name):
            raise RequestError(f"{source} is not an sdist.", fix=_FORMS)
        return _unpacked(Link.from_path(path.resolve()))
    return _released(source)


def _released(text: str) -> Path:
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        requirement = None
    if not requirement or (_ARCHIVE.search(text) and not requirement.url):
        raise RequestError(f"{text!r} is no file or folder here, and no requirement.", fix=_FORMS)
    if requirement.url:
        return fetch(requirement.url)
    if matching := package_index.sdists(requirement):
        return _unpacked(matching[0].link)
    if others := [
        str(sdist.version) for sdist in package_index.sdists(Requirement(requirement.name))
    ]:
        raise RequestError(
            f"No sdist matches {requirement}. The newest are {', '.join(others[:5])}.",
            fix="Choose one of those, or give the project's git URL.",
        )
    raise RequestError(
        f"{requirement.name} is no folder here, and the package index has no sdist of that name.",
        fix="Check the name and the network. If it publishes only wheels, give its git URL.",
    )


def _unpacked(link: Link) -> Path:
    # With no hash, a file on a server may have changed, and is fetched again.
    content = link.file_path.read_bytes() if link.is_file else None
    identity = hashlib.sha256(content).hexdigest() if content else link.hash_option or os.urandom(8)
    entry = cache.supply(_entry_name(_ARCHIVE.sub("", link.filename)), identity)
    cache.fill(entry, lambda: package_index.unpack(link, entry / "tree"))
    return entry / "tree" / (link.subdirectory or "")


def _cloned(source: str) -> Path:
    if not (parts := _GIT.fullmatch(source)) or (parts[2] or "").startswith("-"):
        raise RequestError(f"{source!r} is not a git URL.", fix=_FORMS)
    if not shutil.which("git"):
        raise RequestError("git is not installed.", fix="Install it, or give an sdist.")
    url, revision = parts[1], parts[2] or "HEAD"
    name = Path(url).name.removesuffix(".git")
    with open_log() as log:

        def git(*words: str | Path) -> str:
            fix = "Check the address and the revision, which follows an @."
            env = {"GIT_TERMINAL_PROMPT": "0", **os.environ}
            return log.run(f"Fetching {name}", ["git", *words], env=env, fix=fix)

        # A branch moves, so the entry goes by the commit. A commit is not listed, and stays.
        exact = rf"^(\w+)\t(?:refs/(?:heads|tags)/)?{re.escape(revision)}$"
        listed = re.findall(exact, git("ls-remote", "--", url, revision), re.M)
        commit = listed[0] if listed else revision
        entry = cache.supply(_entry_name(name), url, commit)

        def clone() -> None:
            display.say(f"Cloning {name}")
            git("clone", "--filter=blob:none", "--no-checkout", "--", url, entry / name)
            git("-C", entry / name, "checkout", "--detach", commit)
            git("-C", entry / name, "submodule", "update", "--init", "--recursive")

        cache.fill(entry, clone)
    return entry / name / "".join(parse_qs(parts[3] or "").get("subdirectory", [])[:1])


def _entry_name(name: str) -> str:
    return "source-" + re.sub(r"[^\w.+-]", "_", name)[:80]
