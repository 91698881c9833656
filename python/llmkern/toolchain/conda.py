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
from llmkern.runtime.errors import ToolchainError
from llmkern.toolchain import cache, display
from llmkern.toolchain.process import open_log

RATTLER_VERSION = "0.30.0"
RATTLER = f"py-rattler=={RATTLER_VERSION}"
CHANNEL_VARIABLE = "LLMKERN_CONDA_CHANNEL"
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
            f"arrived whole is kept. {CHANNEL_VARIABLE} names a mirror of conda-forge."
        )
        with display.progress(title, "MB") as advance:
            self._run(title, "install", job, "packages", fix, advance)

    def _run(
        self,
        doing: str,
        action: str,
        job: dict[str, Any],
        store: str,
        fix: str,
        advance: display.Advance | None = None,
    ) -> Any:
        channel = os.environ.get(CHANNEL_VARIABLE) or "conda-forge"
        job = {**job, "channel": channel, "cache": str(cache.use("conda", f"llmkern-{store}"))}
        # The job goes in a file, since a mirror's address can hold a password.
        with tempfile.NamedTemporaryFile("w") as file, open_log() as log:
            json.dump(job, file)
            file.flush()
            command = [self._python, _SCRIPT, child.MARK, action, file.name]
            output = log.run(doing, command, advance=advance, fix=fix)
        return child.answers_in(output.splitlines())[0]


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
