"""Finding a wgmma that lacks its `wgmma.fence`.

A fence must precede a warp's first wgmma, and must come between another instruction's use of a
register and a wgmma's. nvcc is free to move plain arithmetic past the fence, though, and ptxas
copes. So one fence is taken to cover every wgmma up to the warp's next commit.

Sets of warps are the bits of an integer here, because this runs at every instruction.
"""

from collections import defaultdict
from collections.abc import Collection

from llmkern.sim.engine.lanes import WARP
from llmkern.sim.faults import Fault
from llmkern.sim.ptx.names import Register


class WgmmaFences:
    def __init__(self) -> None:
        self._used: defaultdict[int, set[Register]] = defaultdict(set)  # Since the warps' fence.
        self._ever_fenced = 0
        self._fenced_since_commit = 0

    def note(self, warps: int, reads: Collection[Register], writes: Collection[Register]) -> None:
        self._used[warps].update(reads, writes)

    def follow_move(self, source: Register, destination: Register, warps: int) -> None:
        for users, registers in list(self._used.items()):
            if users & warps and source in registers:
                self._used[users & warps].add(destination)

    def fence(self, warps: int) -> None:
        self._ever_fenced |= warps
        self._fenced_since_commit |= warps
        for users in [users for users in self._used if users & warps]:
            registers = self._used.pop(users)
            if others := users & ~warps:
                self._used[others] |= registers

    def commit(self, warps: int) -> None:
        self._fenced_since_commit &= ~warps

    def check(self, registers: Collection[Register], warps: int) -> None:
        if never := warps & ~self._ever_fenced:
            raise _fault("no wgmma.fence precedes the warp's first wgmma", never)
        for users, used in self._used.items():
            late = users & warps & ~self._fenced_since_commit
            if late and not used.isdisjoint(registers):
                name = next(register.name for register in registers if register in used)
                raise _fault(f"no wgmma.fence follows another instruction's use of {name}", late)


def _fault(problem: str, warps: int) -> Fault:
    first = (warps & -warps).bit_length() - 1
    return Fault("missing-fence", problem, first * WARP)
