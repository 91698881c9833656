"""The Python environment that a project's backend runs in."""

import os
import shutil
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from llmkern.build.extension.torches import Torch
from llmkern.runtime.errors import RequestError
from llmkern.toolchain import cache, display
from llmkern.toolchain.process import open_log

# Projects that use torch are built without isolation, so they declare little and assume these.
_ASSUMED = "setuptools", "wheel", "packaging", "numpy", "psutil"
_ONLY_TO_RUN_TORCH = "nvidia", "cuda", "triton", "pytorch-triton"


def environment(python: Path, required: Iterable[str], torch: Torch | None) -> Path:
    """The Python of an environment with those requirements, but for torch. It is made once."""
    wanted = [*required, "patchelf", *(_ASSUMED if torch else ())]
    if torch:
        stated = (need for found in _torch_metadata(torch) for need in found.requires or ())
        wanted += (n for n in stated if not n.startswith(_ONLY_TO_RUN_TORCH) and "extra" not in n)
    wanted = sorted(
        {str(need) for need in map(_parsed, wanted) if not (torch and need.name == "torch")}
    )
    entry = cache.supply(f"environment-{python.name}", python, wanted, torch and torch.release)

    def make() -> None:
        display.say("Installing the build's requirements")
        env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "PIP_USER"))}
        with open_log() as log:
            log.run("Making an environment", [python, "-I", "-m", "venv", "--without-pip", entry])
            # A requirement that needs torch must not bring a second one, or NVIDIA's wheels.
            (site,) = entry.glob("lib/python3.??/site-packages")
            if torch:
                (info := site / f"torch-{torch.version}.dist-info").mkdir()
                fields = f"Metadata-Version: 2.1\nName: torch\nVersion: {torch.version}\n"
                (info / "METADATA").write_text(fields)
            pip = python, "-m", "pip", "--python", entry / "bin/python"
            log.run(
                "Installing the build's requirements",
                [*pip, "install", "--no-compile", "--no-input", *wanted],
                env=env,
                fix="Check the network, and that these can be installed together.",
            )
            if torch:
                shutil.rmtree(info)

    cache.fill(entry, make)
    return entry / "bin/python"


def _torch_metadata(torch: Torch) -> Iterable[metadata.Distribution]:
    return metadata.distributions(name="torch", path=[str(torch.site)])


def _parsed(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise RequestError(
            f"The build requirement {text!r} cannot be read.", fix="Write it like pybind11>=2.13."
        ) from None
