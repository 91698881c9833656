"""What a builder is: one kind of project's way from sources to a wheel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from llmkern.project.identifier import BuildId

Settings = Mapping[str, str | list[str]]


@dataclass(frozen=True)
class Options:
    """How to build, as the user typed it. A `Request` says what to build."""

    toolchain: str = "locked"
    cutlass: Path | None = None
    jobs: str | int | None = None
    settings: Settings = field(default_factory=dict)  # For the backend that packs the wheel.
    editable: bool = False


class Builder(Protocol):
    """Making one checks the whole request, and downloads no toolchain."""

    @property
    def builds(self) -> Sequence[BuildId]:
        """What the request comes to."""

    def announce(self) -> None:
        """Tell the user what will be built, and from what."""

    def to_json(self) -> list[dict[str, object]]:
        """The same, for `--dry-run --json`."""

    def build(self, builds: Sequence[BuildId], folder: Path) -> Path:
        """Make one wheel of some of `self.builds`, inside the empty scratch `folder`."""
