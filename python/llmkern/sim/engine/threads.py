"""A wave's threads: which of them run, and what they have seen."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from llmkern.sim.counters import Launch
from llmkern.sim.engine.access import Access
from llmkern.sim.engine.clocks import Clocks
from llmkern.sim.engine.geometry import Geometry, Shape
from llmkern.sim.engine.lanes import Lanes
from llmkern.sim.engine.regions import Regions
from llmkern.sim.ptx.body import Statement
from llmkern.sim.ptx.module import Kernel
from llmkern.sim.ptx.names import Variable


@dataclass(frozen=True)
class Grid:
    """What the waves of one launch share."""

    kernel: Kernel
    shape: Shape
    regions: Regions
    addresses: dict[Variable, int]  # Each in its own space.
    parameters: int  # The global address at which the space of parameters lies.
    unstarted: deque[int]  # Clusters, which a running one may take over.
    record: Launch
    inexact_fp8: bool


class Threads:
    """The part of a `Wave` that its memory and its barriers depend on."""

    statement: Statement  # The one being executed.

    def __init__(self, grid: Grid, clusters: list[int]) -> None:
        self.grid = grid
        self.regions = grid.regions
        self.geometry = Geometry(grid.shape, clusters)
        self.live = self.active = Lanes(self.geometry.exists)
        self.live_warps = np.full(self.geometry.blocks, self.geometry.block_warps)
        self.progress = 0  # Grows with whatever could end another thread's wait.
        self.clocks = Clocks(self.geometry, mbarriers="mbarrier" in grid.kernel.text)

    @property
    def line(self) -> int:
        return self.statement.line

    def note_global(self, kind: str, access: Access, size: int | None = None) -> None:
        if self.grid.shape.overlaps_previous:
            self.clocks.check_after_previous_launch(access.threads)
        self.grid.record.note(self.statement, "global", kind, access, size)

    def note_shared(self, kind: str, access: Access) -> None:
        self.grid.record.note(self.statement, "shared", kind, access)
