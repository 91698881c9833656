"""What importing something leads to, tried in a child process."""

from dataclasses import dataclass
from pathlib import Path

from llmkern.runtime import child
from llmkern.runtime.machine import Torch
from llmkern.runtime.targets import CudaVersion

WORKER = str(Path(__file__).with_name("worker.py"))


@dataclass(frozen=True)
class Attempt:
    """The worker's answers as one."""

    places: tuple[str, ...] = ()  # The folders, or the file, that Python finds under the name.
    hollow: bool = False  # Whether those are folders without an `__init__.py`.
    error: str = ""  # What was raised, or how the process ended.
    missing_module: str | None = None
    failed_library: str | None = None  # The one that was being loaded.
    mapped: tuple[str, ...] = ()  # The libraries in the process afterwards.
    version: str | None = None  # These three describe torch.
    cuda: str | None = None
    archs: tuple[str, ...] = ()

    @property
    def torch(self) -> Torch | None:
        cuda = CudaVersion.parse(self.cuda) if self.cuda else None
        return Torch(self.version, cuda, tuple(self.archs)) if self.version else None


def ask(*question: str, timeout: float) -> Attempt:
    reply = child.ask(WORKER, *question, timeout=timeout)
    answers = {key: value for answer in reply.answers for key, value in answer.items()}
    if reply.failure:
        answers["error"] = f"Python {reply.failure}"
    return Attempt(**answers)
