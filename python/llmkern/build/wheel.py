"""Building a wheel. `llmkern build`, pip and every other frontend end up here."""

import shutil
import tempfile
from pathlib import Path

from llmkern.audit.report import audit
from llmkern.build import cmake
from llmkern.build.order import Order
from llmkern.build.packer import Settings, packer
from llmkern.project import version
from llmkern.runtime.errors import BuildError, RequestError
from llmkern.runtime.manifest import Manifest
from llmkern.toolchain import display


def label(order: Order) -> str:
    return ".".join(row.label for row in order.rows) or version.KERNEL_FREE


def build_wheel(
    order: Order, out: Path, settings: Settings | None = None, *, editable: bool = False
) -> Path:
    """Build one wheel with all the rows of `order`. It appears in `out` whole or not at all."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(dir=out, prefix=".partial-")
    except OSError as error:
        raise RequestError(
            f"Cannot write to {out}: {error.strerror}.", fix="Choose another folder for the wheel."
        ) from error

    with (
        staging,
        packer(order.project, label(order), settings or {}) as packing,
        tempfile.TemporaryDirectory(prefix="llmkern-") as temporary,
    ):
        variants = _compile(order, Path(temporary, "variants"))
        wheel = packing.pack(variants, Path(temporary), editable=editable)
        _require_clean_audit(wheel)
        return Path(shutil.move(wheel, staging.name)).replace(out / wheel.name)


def _require_clean_audit(wheel: Path) -> None:
    if errors := [finding for finding in audit(wheel).findings if finding.severity == "error"]:
        lines = "".join(f"\n  {error.code}: {error.path} {error.message}" for error in errors)
        raise BuildError(
            f"{wheel.name} failed its audit, and was not written.{lines}", fix=errors[0].fix
        )


def _compile(order: Order, out: Path) -> list[Manifest]:
    out.mkdir()
    manifests = []
    for row in order.rows:
        compiled = cmake.compile_variants(
            order.project, row.variants, order.toolchain_for(row), out, job_count=order.job_count
        )
        manifests += compiled.manifests
        if compiled.messages.strip():
            display.say(compiled.messages.strip())
        if units := compiled.cache_hits + compiled.cache_misses:
            display.say(f"ccache had {compiled.cache_hits} of {units} objects")
    return manifests
