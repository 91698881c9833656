"""What an environment holds where the stand-in for flash-attn would go."""

import json
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from llmkern.provide.flash_attn import DISTRIBUTION, FA3_MODULE, VERSION
from llmkern.runtime.errors import RequestError

_LOCAL_PART = VERSION[VERSION.index("+") :]


@dataclass(frozen=True)
class Occupants:
    """Each is a description, or empty. The stand-in itself does not count."""

    llmkern: str = ""
    flash_attn: str = ""
    fa3: str = ""

    @staticmethod
    def of(python: Path) -> "Occupants":
        script = Path(__file__).with_name("occupants.py").read_text()
        # Neither this folder nor the current one may pass for a part of the environment.
        command = python, "-c", f"import sys; sys.path[:] = filter(None, sys.path)\n{script}"
        names = "llmkern", "flash_attn", FA3_MODULE
        reply = subprocess.run([*command, *names], capture_output=True, text=True)
        if reply.returncode:
            raise RequestError(
                f"{python} cannot say what is installed:\n{reply.stderr.strip()}",
                fix="Mend that environment, or activate another.",
            )
        found = json.loads(reply.stdout.splitlines()[-1])
        parts = (found[name].split(", ") for name in names)
        return Occupants(*(", ".join(p for p in ps if not p.endswith(_LOCAL_PART)) for ps in parts))

    def require_room(self, prefix: Path, *, replace: bool) -> None:
        """Raise unless the stand-in can be installed there, and will then be what Python finds."""
        if not self.llmkern:
            raise RequestError(
                f"The stand-in runs llmkern's kernels, and {prefix} has no llmkern.",
                fix="Run `llmkern build --install` first.",
            )
        if not self.flash_attn:
            return
        name = self.flash_attn.partition(" ")[0].lower().replace("_", "-")
        if name != DISTRIBUTION or ", " in self.flash_attn:
            raise RequestError(
                f"In {prefix}, flash_attn comes from {self.flash_attn}, which an installer would "
                "not remove for the stand-in.",
                fix="Uninstall or remove that first.",
            )
        if not replace:
            raise RequestError(
                f"{prefix} has the real {self.flash_attn}, which may have taken hours to build.",
                fix="Add --replace to uninstall it, or use another environment.",
            )


def installed_version() -> str | None:
    """The stand-in's version, if it is the flash-attn of this environment."""
    try:
        version = metadata.version(DISTRIBUTION)
    except metadata.PackageNotFoundError:
        return None
    return version if version and version.endswith(_LOCAL_PART) else None
