"""Running `conda_script.py`. py-rattler takes 86 MB, so it is borrowed and not installed."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from llmkern.runtime import child
from llmkern.runtime.errors import RequestError, ToolchainError
from llmkern.toolchain import cache, certificates, display
from llmkern.toolchain.process import ToolFailure, open_log

RATTLER_VERSION = "0.30.0"
RATTLER = f"py-rattler=={RATTLER_VERSION}"
CHANNEL_VARIABLE = "LLMKERN_CONDA_CHANNEL"
TIMEOUT_VARIABLE = "CONDA_REMOTE_READ_TIMEOUT_SECS"
_ATTEMPTS = 3
_SCRIPT = str(Path(__file__).with_name("conda_script.py"))


class Conda:
    def __init__(self, python: str) -> None:
        self._python = python

    def solve(self, specs: list[str], platform: str) -> dict[str, Any]:
        job = {"specs": specs, "platform": platform}
        fix = "Check that conda-forge has this CUDA version, gcc and CUTLASS."
        packages: dict[str, Any] = self._run("Solving the toolchain", "solve", job, "repodata", fix)
        return packages

    def install(self, title: str, packages: dict[str, Any], prefix: Path) -> None:
        job = {"packages": packages, "prefix": str(prefix)}
        fix = (
            "Check the network and the free disk space, and run the command again: what "
            f"arrived whole is kept. {CHANNEL_VARIABLE} names a mirror of conda-forge, and "
            "PIP_CERT or CONDA_SSL_VERIFY a file with a proxy's certificate."
        )
        with display.progress(title, "MB") as advance:
            self._run(title, "install", job, "packages", fix, advance, _ATTEMPTS)

    def _run(
        self,
        doing: str,
        action: str,
        job: dict[str, Any],
        store: str,
        fix: str,
        advance: display.Advance | None = None,
        attempts: int = 1,
    ) -> Any:
        channel = os.environ.get(CHANNEL_VARIABLE) or "conda-forge"
        job = job | {
            "channel": channel,
            "cache": str(cache.use("conda", f"llmkern-{store}")),
            "timeout": _timeout(),
            "verify": certificates.are_checked(),
        }
        with tempfile.TemporaryDirectory() as folder, open_log() as log:
            # The job goes in a file, since a mirror's address can hold a password.
            (file := Path(folder, "job.json")).write_text(json.dumps(job))
            env = dict(os.environ)
            if trusted := certificates.bundle():
                env["SSL_CERT_FILE"] = str(Path(folder, "trusted.pem"))
                Path(env["SSL_CERT_FILE"]).write_bytes(trusted)
            command = [self._python, _SCRIPT, child.MARK, action, str(file)]
            while True:
                try:
                    output = log.run(doing, command, env=env, advance=advance, fix=fix)
                    return child.answers_in(output.splitlines())[0]
                except ToolFailure:
                    if not (attempts := attempts - 1):
                        raise
                    display.say(f"{doing} broke off. Trying again.")


def _timeout() -> float:
    """The seconds for which a download may stand still."""
    text = os.environ.get(TIMEOUT_VARIABLE) or "30"
    try:
        return float(text)
    except ValueError:
        raise RequestError(f"{TIMEOUT_VARIABLE} is {text!r}.", fix="Give seconds.") from None


@contextmanager
def conda() -> Iterator[Conda]:
    if any(found.version == RATTLER_VERSION for found in metadata.distributions(name="py-rattler")):
        yield Conda(sys.executable)
        return

    from build.env import DefaultIsolatedEnv

    from build import BuildException, FailedProcessError

    display.say(f"Fetching {RATTLER}, which installs toolchains")
    try:
        with DefaultIsolatedEnv() as environment:
            environment.install([RATTLER])
            yield Conda(environment.python_executable)
    except (BuildException, FailedProcessError, subprocess.CalledProcessError) as error:
        raise ToolchainError(
            f"Cannot install {RATTLER} into a temporary environment.",
            fix=f"`pip install {RATTLER}` shows why, and makes that step needless. "
            "Without a network, use `--toolchain system`.",
        ) from error
