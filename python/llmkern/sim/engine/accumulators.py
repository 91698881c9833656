"""Registers that belong to a wgmma until its wait."""

from collections.abc import Iterable

import numpy as np

from llmkern.sim.engine.clocks import Queue
from llmkern.sim.engine.lanes import WARP
from llmkern.sim.faults import Fault
from llmkern.sim.formats import Array
from llmkern.sim.ptx.names import Register


class InFlightRegisters(dict[Register, Array]):
    """For each such register, the time in each warp's queue at which its wgmma ends."""

    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self._queue = queue
        self._never = np.zeros_like(queue.now)
        self._cleared = self._never, self._never  # The last times and warps that passed `check`.

    def add(self, registers: Iterable[Register], warps: Array, until: Array | None = None) -> None:
        until = self._queue.now if until is None else until
        # Registers added together share one array, so few are made.
        renewed: dict[int, tuple[Array, Array]] = {}
        for register in registers:
            old = self.get(register, self._never)
            if id(old) not in renewed:
                new = old.copy()
                new[warps] = until[warps]
                renewed[id(old)] = old, new
            self[register] = renewed[id(old)][1]

    def follow_move(self, source: Register, destination: Register, warps: Array) -> None:
        """nvcc renames with `mov`, which ptxas removes, so a move is no use of the value."""
        self.add([destination], warps, self.get(source, self._never))

    def check(self, registers: Iterable[Register], warps: Array) -> None:
        for register in registers:
            until = self.get(register)
            if until is None or (until is self._cleared[0] and warps is self._cleared[1]):
                continue
            if (late := (until > self._queue.finished)[warps]).any():
                problem = f"{register.name} belongs to a wgmma that has not been waited for"
                raise Fault("missing-wait", problem, int(warps[late.argmax()]) * WARP)
            self._cleared = until, warps

    def drop_finished(self) -> None:
        times = {id(until): until for until in self.values()}
        finished = {key for key, until in times.items() if (until <= self._queue.finished).all()}
        for register in [register for register, until in self.items() if id(until) in finished]:
            del self[register]
