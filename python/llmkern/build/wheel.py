"""What every wheel goes through, whichever builder makes it and whichever frontend asked."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from llmkern.audit.report import audit
from llmkern.build.builder import Builder
from llmkern.project.identifier import BuildId
from llmkern.runtime.errors import BuildError, RequestError


def build_wheel(builder: Builder, builds: Sequence[BuildId], out: Path) -> Path:
    """Build one wheel with all of `builds`. It appears in `out` whole or not at all."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(dir=out, prefix=".partial-")
    except OSError as error:
        raise RequestError(
            f"Cannot write to {out}: {error.strerror}.", fix="Choose another folder for the wheel."
        ) from error

    with staging, tempfile.TemporaryDirectory(prefix="llmkern-") as scratch:
        wheel = builder.build(builds, Path(scratch))
        _require_clean_audit(wheel)
        return Path(shutil.move(wheel, staging.name)).replace(out / wheel.name)


def _require_clean_audit(wheel: Path) -> None:
    if errors := [finding for finding in audit(wheel).findings if finding.severity == "error"]:
        lines = "".join(f"\n  {error.code}: {error.path} {error.message}" for error in errors)
        raise BuildError(
            f"{wheel.name} failed its audit, and was not written.{lines}", fix=errors[0].fix
        )
