"""The slot through which a simulated GPU takes the place of a real one."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from .loader import Loader
from .packet import Tensor


class Simulation(Protocol):
    def loader(self, package: str) -> Loader:
        """A loader of `package`'s kernels, whose machine has the simulated GPU as device 0."""

    def lend(self, tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
        """Let kernels touch `tensors`, and raise on exit what went wrong meanwhile.

        The sequence grows when an op asks for scratch memory, so read it at each launch.
        """


# One for the process, not one per thread: a test's other threads see the same GPU.
active: Simulation | None = None
