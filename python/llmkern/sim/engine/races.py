"""Finding two accesses to the same bytes that nothing puts in order.

A history holds, for each cell of memory, its last write, or the last read by each agent. There is
one history for each width of access, so that 16-byte traffic never pays for byte-sized cells. An
access goes into the history of its width, and is checked against all that have entries nearby.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from llmkern.sim.engine.clocks import BULK, COPY, FENCED, MBARRIER, PLAIN, TENSOR, Clocks, Stamp
from llmkern.sim.engine.lanes import WARP
from llmkern.sim.faults import Fault
from llmkern.sim.formats import Array

READ, WRITE, ATOMIC = "read", "write", "atomic update"
_PAGE_SHIFT = 7
_ACTORS = {PLAIN: "", COPY: "a cp.async of ", BULK: "a bulk store of ", TENSOR: "an MMA of "}


@dataclass
class _History:
    kind: str
    width: int
    group: int  # Of the agents that read. Any agent may be a writer.
    bit: int
    times: Array  # A row for each cell, and for reads a column for each agent of the group.
    agents: Array
    lines: Array

    def look_up(self, table: Array, index: Array, width: int) -> Array:
        """The rows of the cells that each access covers, along a new axis."""
        rows = table.reshape(-1, max(width // self.width, 1), *table.shape[1:])
        return rows.take(index >> max(width, self.width).bit_length() - 1, 0)


class RaceDetector:
    def __init__(
        self,
        clocks: Clocks,
        size: int,
        describe: Callable[[int], str],
        *,
        behind_proxy: bool = True,
    ) -> None:
        """`behind_proxy`: whether TMA and MMAs see a plain store only after a proxy fence."""
        self._needs_fence = (BULK, TENSOR) if behind_proxy else ()
        self._clocks = clocks
        self._size = size
        self._describe = describe
        self._histories: dict[tuple[str, int, int], _History] = {}
        self._present = np.zeros((size >> _PAGE_SHIFT) + 1, np.uint32)  # A bit for each history.

    def note(
        self,
        kind: str,
        index: Array,
        width: int,
        stamp: Stamp,
        line: int,
        changes: Array | None = None,
    ) -> None:
        """Check and record accesses of `width` bytes at each byte `index`.

        Two writes of the same value are no race: `changes` is false where a write is one of them.
        """
        pages = index >> _PAGE_SHIFT
        present = self._present.take(pages)
        nearby = int(np.bitwise_or.reduce(present, None))
        for history in self._histories.values():
            if not nearby & history.bit:
                continue
            if history.kind == WRITE:
                self._check_writes(history, kind, index, width, stamp, changes)
                if kind == WRITE and history.width < width:
                    # What is overwritten no longer needs a proxy fence.
                    history.times.reshape(-1, width // history.width)[index // width] = 0
            elif history.kind != kind:
                self._check_reads(history, kind, index, width, stamp)

        history = self._history(kind, width, stamp.group)
        self._present[pages] = present | history.bit
        cells = index >> width.bit_length() - 1
        if kind == WRITE:
            history.times[cells], history.agents[cells] = stamp.time, stamp.agent
            history.lines[cells] = line
        else:
            columns = self._clocks.width
            history.times.ravel()[cells * columns + (stamp.agent - stamp.group * columns)] = (
                stamp.time
            )

    def check_overwritten(self, index: Array, width: int, stamp: Stamp, lost: Array) -> None:
        """After a store: `lost` marks the values that another thread of the same store replaced."""
        winners = self._history(WRITE, width, PLAIN).agents[index // width]
        if (clashes := lost & (winners != stamp.agent)).any():
            at = int(clashes.argmax())
            raise Fault(
                "race",
                f"{self._name(int(winners[at]))} writes another value to "
                f"{self._describe(int(index[at]))} at the same time",
                int(stamp.warp[at]) * WARP,
            )

    def _history(self, kind: str, width: int, group: int) -> _History:
        key = kind, width, PLAIN if kind == WRITE else group
        if key not in self._histories:
            cells = self._size // width
            times = np.zeros(cells if kind == WRITE else (cells, self._clocks.width), np.int32)
            agents, lines = np.zeros((2, cells * (kind == WRITE)), np.int32)
            self._histories[key] = _History(*key, 1 << len(self._histories), times, agents, lines)
        return self._histories[key]

    def _check_writes(
        self,
        history: _History,
        kind: str,
        index: Array,
        width: int,
        stamp: Stamp,
        changes: Array | None,
    ) -> None:
        agents = history.look_up(history.agents, index, width)
        times = history.look_up(history.times, index, width)
        entries = (stamp.warp * stamp.seen.shape[1])[..., None] + agents
        unordered = stamp.seen.take(entries) < times
        columns = self._clocks.width
        if changes is not None:
            unordered &= changes[..., None] | (agents >= columns)
        code = ""
        if not unordered.any():
            if stamp.group not in self._needs_fence or not (plain := agents < columns).any():
                return
            unordered = plain & (stamp.seen.take(entries + FENCED * columns, mode="clip") < times)
            if not unordered.any():
                return
            code = "missing-fence"

        at = tuple(np.argwhere(unordered)[0])
        agent, warp = int(agents[at]), int(np.broadcast_to(stamp.warp, index.shape)[at[:-1]])
        line = history.look_up(history.lines, index, width)[at]
        first = warp - warp % columns
        awaited = self._clocks.seen[first : first + columns, agent].max() >= times[at]
        in_flight = agent >= MBARRIER * columns or (agent >= columns and not awaited)
        code = code or ("missing-wait" if in_flight else "race")
        lacking = {"missing-fence": "proxy fence", "missing-wait": "wait", "race": "barrier"}[code]
        raise Fault(
            code,
            f"this {kind} of {self._describe(int(index[at[:-1]]))} follows a write by "
            f"{self._name(agent)} (line {line}) with no {lacking} between them",
            warp * WARP,
        )

    def _check_reads(
        self, history: _History, kind: str, index: Array, width: int, stamp: Stamp
    ) -> None:
        first = history.group * self._clocks.width
        known = stamp.seen[:, first : first + self._clocks.width].take(stamp.warp, 0)
        unordered = history.look_up(history.times, index, width) > known[..., None, :]
        if unordered.any():
            *access, _, column = np.argwhere(unordered)[0]
            plain = history.group == PLAIN
            raise Fault(
                "race" if plain else "buffer-in-use",
                f"this {kind} of {self._describe(int(index[tuple(access)]))} follows a "
                f"{history.kind} by {self._name(first + int(column))} with no "
                f"{'barrier' if plain else 'wait and barrier'} between them",
                int(np.broadcast_to(stamp.warp, index.shape)[tuple(access)]) * WARP,
            )

    def _name(self, agent: int) -> str:
        group, warp = divmod(agent, self._clocks.width)
        return _ACTORS[group] + self._clocks.name(warp) if group < MBARRIER else "a bulk copy"
