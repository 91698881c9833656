"""The identifier of a build, and the label that it gives a wheel's version."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from packaging.version import Version

from llmkern.runtime.machine import host_cpu
from llmkern.runtime.targets import CudaVersion, Target

# Public indexes accept no local version, so a pin to this one cannot match a stranger's upload.
KERNEL_FREE = "cpu"

_BUILD = r"(cu\d{3})(?:\.torch(\d+\.\d+))?((?:\.sm\d{2,3})*)"
_LABEL = re.compile(rf"(?:{KERNEL_FREE}|{_BUILD}(?:\.{_BUILD})*)(?=\.|$)")


@dataclass(frozen=True)
class BuildId:
    """One build, like `cu129.sm80-x86_64` or `cu128.torch2.8.sm120-cp311-x86_64`."""

    cuda: CudaVersion
    targets: tuple[Target, ...] = ()  # Empty means all that the project lists for this CUDA.
    torch: str | None = None  # Like 2.8, if the binaries need that torch.
    python: str | None = None  # Like 3.11, if they need that Python.
    platform: str = field(default_factory=host_cpu)

    @property
    def label(self) -> str:
        """The part that a wheel's version holds. Its tags hold the Python and the platform."""
        torch = [f"torch{self.torch}"] if self.torch else []
        return ".".join([self.cuda.tag, *torch, *(f"sm{target.sm}" for target in self.targets)])

    def __str__(self) -> str:
        python = [f"cp{self.python.replace('.', '')}"] if self.python else []
        return "-".join([self.label, *python, self.platform])


def label_of(builds: Sequence[BuildId]) -> str:
    """The label of one wheel that holds all of `builds`."""
    return ".".join(build.label for build in builds) or KERNEL_FREE


def label_in(local: str | None) -> str | None:
    """The label that opens a version's local part, such as `cu129.sm80` in `cu129.sm80.dirty`."""
    match = _LABEL.match(local or "")
    return match[0] if match else None


def builds_in(label: str) -> list[BuildId]:
    """As much of each build as its label says: targets lose their suffix."""
    return [
        BuildId(
            CudaVersion.parse(cuda), tuple(map(Target.parse, sms.split(".")[1:])), torch or None
        )
        for cuda, torch, sms in re.findall(_BUILD, label)
    ]


def labelled(version: str, label: str) -> str:
    """`version` with `label` opening its local part, in place of any label that it had."""
    parsed = Version(version)
    rest = (parsed.local or "").removeprefix(label_in(parsed.local) or "").lstrip(".")
    return f"{parsed.public}+{label}.{rest}".rstrip(".")
