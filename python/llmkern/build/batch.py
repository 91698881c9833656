"""Several wheels from one request, where one that fails does not lose the others."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from llmkern.build import wheel
from llmkern.build.builder import Builder
from llmkern.project.identifier import BuildId, label_of
from llmkern.runtime.errors import LlmkernError, RequestError
from llmkern.toolchain import display
from llmkern.toolchain.process import open_log


@dataclass(frozen=True)
class Outcome:
    label: str
    seconds: float
    wheel: Path | None = None
    error: LlmkernError | None = None

    def to_json(self) -> dict[str, object]:
        return {
            "label": self.label,
            "seconds": round(self.seconds, 1),
            "wheel": self.wheel and str(self.wheel),
            "bytes": self.wheel and self.wheel.stat().st_size,
            "error": self.error and str(self.error),
        }


def split(builds: Sequence[BuildId], *, bundle: bool, install: bool) -> list[Sequence[BuildId]]:
    """The builds of each wheel."""
    wheels = [builds] if bundle else [[build] for build in builds]
    if install and len(wheels) > 1:
        raise RequestError(
            f"This builds {len(wheels)} wheels, and only one can be installed.",
            fix="Add --bundle, or give a single --cuda.",
        )
    return list(wheels)


def build_each(builder: Builder, wheels: Sequence[Sequence[BuildId]], out: Path) -> list[Outcome]:
    outcomes = []
    for builds in wheels:
        start, built, failure = time.monotonic(), None, None
        try:
            built = wheel.build_wheel(builder, builds, out)
        except LlmkernError as error:
            display.report(failure := error)
        outcomes.append(Outcome(label_of(builds), time.monotonic() - start, built, failure))
    return outcomes


def install(built: Path) -> None:
    """Install into the running Python, even over a build with the same version."""
    # uv's environments have no pip.
    installer = [sys.executable, "-m", "pip"] if find_spec("pip") else ["uv", "pip"]
    python = [] if find_spec("pip") else ["--python", sys.executable]
    with open_log() as log:
        log.run(
            "Installing the wheel",
            [*installer, "install", *python, "--force-reinstall", "--no-deps", built.absolute()],
            fix=f"The wheel is built. Install {built} yourself.",
        )
