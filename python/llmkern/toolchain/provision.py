"""Running `conda.py`. py-rattler takes 86 MB, so it is borrowed for the job and not installed."""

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

from llmkern.runtime.errors import ToolchainError
from llmkern.toolchain import cache, display
from llmkern.toolchain.process import open_log

RATTLER_VERSION = "0.30.0"
RATTLER = f"py-rattler=={RATTLER_VERSION}"
CHANNEL_VARIABLE = "LLMKERN_CONDA_CHANNEL"


class Conda:
    def __init__(self, python: str) -> None:
        self._python = python

    def solve(self, specs: list[str], platform: str) -> dict[str, Any]:
        with tempfile.NamedTemporaryFile() as answer:
            self._run(
                "Solving the toolchain",
                {
                    "action": "solve",
                    "specs": specs,
                    "platform": platform,
                    "cache": str(cache.use("conda", "llmkern-repodata")),
                    "answer": answer.name,
                },
                fix="Check that conda-forge has this CUDA version, gcc and CUTLASS.",
            )
            packages: dict[str, Any] = json.load(answer)
        return packages

    def install(self, title: str, packages: dict[str, Any], prefix: Path) -> None:
        with display.progress(title, "MB") as advance:
            self._run(
                title,
                {
                    "action": "install",
                    "packages": packages,
                    "prefix": str(prefix),
                    "cache": str(cache.use("conda", "llmkern-packages")),
                },
                advance,
                fix="Check the network and the free disk space, and run the command again: what "
                f"arrived whole is kept. {CHANNEL_VARIABLE} names a mirror of conda-forge.",
            )

    def _run(
        self, doing: str, job: dict[str, Any], advance: display.Advance | None = None, *, fix: str
    ) -> None:
        channel = os.environ.get(CHANNEL_VARIABLE) or "conda-forge"
        with tempfile.NamedTemporaryFile("w") as file, open_log() as log:
            json.dump({**job, "channel": channel}, file)
            file.flush()
            script = Path(__file__).with_name("conda.py")
            log.run(doing, [self._python, script, file.name], advance=advance, fix=fix)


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
