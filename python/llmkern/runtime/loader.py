"""Finding each device's library, once, or saying why there is none."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from .driver_faults import require_gpu
from .errors import KernelUnavailableError
from .library import Library
from .machine import Machine, probe
from .manifest import Variant
from .resolution import Package, resolve

T = TypeVar("T")


class Source(Protocol):
    """Where a loader's variants come from: an install, or whatever builds them on demand."""

    def describe(self) -> Package: ...

    def verify(self, variant: Variant, machine: Machine, /) -> None:
        """Raise unless `variant` can be trusted."""

    def open(self, variant: Variant, kernel: str) -> Library:
        """A library of `variant` that holds `kernel`."""


@dataclass(frozen=True)
class Support:
    """True if a kernel can run. Either way, `reason` says why."""

    available: bool
    reason: str
    # What a call would raise, with its `code` and `fix`.
    error: KernelUnavailableError | None = field(default=None, repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.available


class Loader:
    """Its methods may be called from any thread, and before or after a fork."""

    def __init__(
        self, package: str, source: Source, machine: Callable[[], Machine] = probe
    ) -> None:
        self.package = package
        self.alternatives: Mapping[str, str] = {}  # What to do without a kernel.
        self._source = source
        self._probe = machine
        self._machine: Machine | None = None
        self._libraries: dict[tuple[str, int], Library] = {}
        self._support: dict[tuple[str, int], Support] = {}
        self._lock = threading.Lock()
        _LOADERS.add(self)

    def library(self, kernel: str, device: int) -> Library:
        if (library := self._libraries.get((kernel, device))) is None:
            with self._lock:
                library = self._source.open(self.variant(kernel, device), kernel)
                self._remember(self._libraries, (kernel, device), library)
        return library

    def supports(self, kernel: str, device: int) -> Support:
        if (support := self._support.get((kernel, device))) is None:
            with self._lock:
                try:
                    support = Support(True, f"{self.variant(kernel, device).name} holds {kernel}")
                except KernelUnavailableError as error:
                    # A traceback would keep the caller's tensors alive.
                    support = Support(False, str(error), _without_frames(error))
                self._remember(self._support, (kernel, device), support)
        return support

    def variant(self, kernel: str, device: int) -> Variant:
        """The device's variant, provided that it holds `kernel` and can be trusted."""
        if self._machine is None or self._machine.provisional:
            self._machine = self._probe()
        machine = self._machine
        require_gpu(self.package, machine, device)  # Without one, the install does not matter.
        package = replace(self._source.describe(), alternatives=self.alternatives)
        variant = resolve(package, machine, device, kernel)
        self._source.verify(variant, machine)
        return variant

    def _remember(self, answers: dict[tuple[str, int], T], key: tuple[str, int], answer: T) -> None:
        if self._machine and not self._machine.provisional:
            answers[key] = answer


def _without_frames(error: KernelUnavailableError) -> KernelUnavailableError:
    link: BaseException | None = error
    while link:
        link.__traceback__, link.__context__, link = None, None, link.__cause__
    return error


def _unlock_after_fork() -> None:
    """The thread that held a lock at the fork does not exist in the child."""
    for loader in _LOADERS:
        loader._lock = threading.Lock()


_LOADERS: weakref.WeakSet[Loader] = weakref.WeakSet()
os.register_at_fork(after_in_child=_unlock_after_fork)
