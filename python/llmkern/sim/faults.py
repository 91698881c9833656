"""What goes wrong inside a kernel, before the scheduler adds where it happened."""

from llmkern.runtime.errors import SimulationError

_FIXES = {
    "out-of-bounds": "Check the index and its guard.",
    "misaligned": "Align the address, or use a narrower access.",
    "missing-wait": "Wait for the asynchronous operation before using its result.",
    "buffer-in-use": "Wait until the asynchronous reader has finished before reusing its buffer.",
    "race": "Put a barrier between the two accesses.",
    "missing-fence": "Put fence.proxy.async (for memory) or wgmma.fence (for registers) between.",
    "deadlock": "Check each barrier's arrival count, byte count and phase.",
    "trap": "The kernel gave up by itself: see the condition before this instruction.",
    "illegal": "See this instruction's rules in the PTX manual.",
    "unsupported": "Use another instruction or mode, or add it to llmkern.sim.",
}


class Fault(Exception):
    """`thread` counts through the wave. Without it, the first active thread is named."""

    def __init__(self, code: str, message: str, thread: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.thread = thread

    def located(
        self, kernel: str, block: tuple[int, ...], thread: int, line: int, instruction: str
    ) -> SimulationError:
        warp, lane = divmod(thread, 32)
        error = SimulationError(
            f"{self.code}: {self}\n"
            f"  kernel       {kernel[:300]}\n"
            f"  thread       block {block}, warp {warp}, lane {lane}\n"
            f"  instruction  {instruction[:300]}   (line {line} of its PTX)",
            code=self.code,
            fix=_FIXES[self.code],
        )
        error.kernel, error.block, error.warp, error.instruction = kernel, block, warp, instruction
        return error


def unsupported(what: str) -> Fault:
    return Fault("unsupported", f"the simulator does not know {what}")
