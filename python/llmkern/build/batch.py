"""Several wheels from one order, where one that fails does not lose the others."""

import sys
import time
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from llmkern.build import wheel
from llmkern.build.order import Order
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


def split(order: Order, *, bundle: bool, install: bool) -> list[Order]:
    """An order for each wheel."""
    orders = [order] if bundle else [replace(order, rows=[row]) for row in order.rows]
    if install and len(orders) > 1:
        raise RequestError(
            f"This builds {len(orders)} wheels, and only one can be installed.",
            fix="Add --bundle, or give a single --cuda.",
        )
    return orders


def build_each(orders: list[Order], out: Path) -> list[Outcome]:
    outcomes = []
    for order in orders:
        start, built, failure = time.monotonic(), None, None
        try:
            built = wheel.build_wheel(order, out)
        except LlmkernError as error:
            display.report(failure := error)
        outcomes.append(Outcome(wheel.label(order), time.monotonic() - start, built, failure))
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
