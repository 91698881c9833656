"""The slot through which a simulated GPU takes the place of a real one.

A wheel that carries an older copy of this package calls what it finds in the slot, so `Simulation`,
`Loader.library`, `Loader.supports` and `Library.call` must go on taking the calls they take today.
"""

import sys
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from .loader import Loader


class Simulation(Hashable, Protocol):
    def loader(self, package: str) -> Loader:
        """A loader of `package`'s kernels, whose machine has the simulated GPU as device 0."""

    def lend(self, tensors: Sequence[Any]) -> AbstractContextManager[None]:
        """Let kernels touch `tensors`, and raise on exit what went wrong meanwhile.

        The sequence grows when an op asks for scratch memory, so read it at each launch.
        """


# One for the process, not one per thread: a test's other threads see the same GPU.
active: Simulation | None = None

# Every copy of this module gives way to the first, so that the process has one slot.
sys.modules[__name__] = sys.modules.setdefault("_llmkern_simulation", sys.modules[__name__])
