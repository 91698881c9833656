"""What decoding makes of an instruction, for the scheduler to run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from llmkern.sim.engine.wave import Wave
from llmkern.sim.formats import Array
from llmkern.sim.ptx.names import Register

Action = Callable[[Wave], None]  # Acts for `wave.active`.
Reader = Callable[[Wave], Array]  # Gives an element for every thread of the wave.


def nothing(wave: Wave) -> None:
    pass


@dataclass(frozen=True)
class Blocking:
    """An instruction that threads may have to wait at.

    They first gather with their `members`, then `arrive`, wait until they are `ready`, and `run`.
    """

    run: Action = nothing
    members: Literal["warp", "warpgroup"] | Reader | None = None  # A reader gives lane masks.
    arrive: Action | None = None
    ready: Reader | None = None
    # When nothing else can move, a wait times out, as a poll does. After this many timeouts with no
    # progress anywhere, it is a deadlock.
    max_timeouts: int = 0
    describe: Callable[[Wave, int], str] | None = None  # What a thread is waiting for.


@dataclass(frozen=True)
class Decoded:
    effect: Action | Blocking | None  # None for a branch or an exit.
    guard: Reader | None
    reads: frozenset[Register]
    writes: frozenset[Register]
