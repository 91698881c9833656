"""Driving the `docker` command."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from llmkern.runtime.errors import BuildError, RequestError
from llmkern.toolchain.conda import CHANNEL_VARIABLE

_MIRROR_VARIABLES = "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", CHANNEL_VARIABLE
_CERTIFICATE_VARIABLES = "PIP_CERT", "SSL_CERT_FILE"
_ENGINE_TIMEOUT_SECONDS = 30

_PATH_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?:(?:\w[\w-]*(?:\.[\w-]+)+(?::\d+)?|\w[\w-]*:\d+|\[[\da-fA-F:]+\](?::\d+)?)/)?"
    rf"{_PATH_PART}(?:/{_PATH_PART})*(?P<tag>:\w[\w.-]{{0,127}})?",
    re.ASCII,
)


def with_tag(reference: str, tag: str) -> str:
    """Check an image's name, and add `tag` if it has none."""
    if not (match := _REFERENCE.fullmatch(reference)):
        raise RequestError(
            f"{reference!r} is not an image name.",
            fix="Write it like HOST/team/name or HOST/team/name:tag, with the name in lower case.",
        )
    return reference if match["tag"] else f"{reference}:{tag}"


def require_engine() -> None:
    without = "`--context DIR` needs no engine, and leaves the rest to another builder."
    if not shutil.which("docker"):
        raise BuildError(
            "Building an image needs Docker, and there is no `docker` on PATH.",
            fix=f"Install Docker with its buildx plugin. {without}",
            code="no-engine",
        )
    try:
        subprocess.run(
            ["docker", "version", "--format", "{{.Server.Version}}"],
            capture_output=True,
            check=True,
            timeout=_ENGINE_TIMEOUT_SECONDS,
        )
    except subprocess.SubprocessError as error:
        said = getattr(error, "stderr", None) or b"It did not answer in time."
        raise BuildError(
            f"No Docker engine can be reached.\n  {said.decode(errors='replace').strip()}",
            fix=f"Start Docker, join the docker group, or set DOCKER_HOST. {without}",
            code="no-engine",
        ) from None


def build(context: Path, options: Sequence[str]) -> None:
    """Build, with this shell's package mirrors and certificates lent to the steps as secrets."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as mirrors:
        for name in filter(os.environ.get, _MIRROR_VARIABLES):
            print(f"export {name}={shlex.quote(os.environ[name])}", file=mirrors, flush=True)
        secrets = [f"--secret=id=mirrors,src={mirrors.name}"]
        if bundle := next(filter(None, map(os.environ.get, _CERTIFICATE_VARIABLES)), None):
            secrets.append(f"--secret=id=certificates,src={bundle}")
        _run(
            ["build", *secrets, *options, str(context)],
            "Docker could not build the image. Its output is above.",
            fix="If a download failed, try `--network host`, or name a mirror in PIP_INDEX_URL. "
            "`--base` names another base image.",
        )


def push(image: str, reference: str) -> None:
    failure = f"{image} is built, but could not be pushed to {reference}."
    for arguments in (["tag", image, reference], ["push", reference]):
        _run(arguments, failure, fix="Check the name, and `docker login` to its registry.")


def size(image: str) -> int:
    command = ["docker", "image", "inspect", "--format", "{{.Size}}", image]
    return int(subprocess.check_output(command))


def _run(arguments: Sequence[str], failure: str, *, fix: str) -> None:
    env = {**os.environ, "DOCKER_BUILDKIT": "1"}
    with subprocess.Popen(["docker", *arguments], env=env, stdout=sys.stderr) as process:
        try:
            status = process.wait()
        finally:
            process.terminate()
    if status:
        raise BuildError(failure, fix=fix)
