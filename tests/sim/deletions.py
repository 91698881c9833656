"""Each synchronisation of FA2 and FA3 is deleted in turn: it is caught, or known to be redundant.

It takes minutes, so the suite leaves it out. `pytest tests/sim/deletions.py -s` prints the counts,
and every deletion that is not caught with its reason.
"""

import re
from collections import Counter
from dataclasses import replace

import pytest
import torch

from llmkern import sim
from llmkern.sim import gpu as launching
from llmkern.sim.engine.steps import nothing
from llmkern.sim.instructions import decode
from support.attention import Case, Data

SYNCHRONISES = re.compile(
    r"bar\.|barrier\.|fence\.|griddepcontrol\.wait|mbarrier\.(arrive|try_wait|test_wait)"
    r"|cp\.async\.(bulk\.)?(commit|wait|mbarrier)|wgmma\.(fence|commit|wait)"
)

# For one block: a launch that overlaps, more short tiles than the rings hold, and long tiles.
LONG = Case((130, 9, 9, 9), (420, 20, 20, 560), "paged", heads=1, dim=128)
PIPELINED = [
    replace(LONG, queries=(70,), keys=(150,), layout="cache"),
    replace(LONG, queries=(70,) + (3,) * 6, keys=(20,) + (128,) * 6),
    LONG,
]
SMALL = Case((70,), (200,), "paged", heads=1, causal=True)
SMS = {"fa2": 80, "fa3": 90}
KERNELS = {
    "fa3": PIPELINED,
    "fa3-sparse": [replace(case, sparse=64, page=64) for case in PIPELINED],
    "fa3-fp8": [replace(case, fp8=True) for case in PIPELINED],
    "fa2": [SMALL],
    "fa2-queries-in-shared": [replace(SMALL, dim=128)],
    "fa2-fp8": [replace(SMALL, dim=128, fp8=True)],
}

# Why a deletion is harmless, by a pattern for its kernel, its opcode and its lines of source.
REDUNDANT = {
    r"fence\.mbarrier_init": "With no cluster, the block's barrier publishes the mbarriers.",
    r"wgmma\.fence.*kAddValues": "No register is touched between the scores' fence and this one.",
    r"try_wait.*kGeneral\) shared_\.value_operands\(\)\.wait_for": (
        "The second wait for the same phase, which is there to steer ptxas."
    ),
    r"^fa3-fp8.*try_wait.*add_values": (
        "The warps that hand over a step's keys have handed over the last step's values before. "
        "After a tile's last step, spread_nan has waited for them."
    ),
    r"^fa3-fp8.*fence\.proxy.*load_values": "Threads, not MMAs, read the rows that it zeroes.",
    r"bar\.warp\.sync.*spread_nan": "The barrier of the next turn comes before the release.",
    r"bar\.warp\.sync \| if \(lane_index\(\) == 0\) wide\.full": "It only keeps the warp together.",
    r"bar\.warp\.sync.*end_work.*widen": "The last hand_over has just synchronised the warp.",
    r"bar\.sync.*wait_for_turn": "Turns only pace the consumers, and guard no data.",
    r"try_wait.*work_wanted": "It only delays claiming a tile. The ring has a wait of its own.",
    r"(release|end_work).*end_tile\(softmax_\)|release.*await_output\(\); \| Consumer": (
        "After the block's last tile, nobody refills the slot."
    ),
    r"bar\.warp\.sync \| // If lane 0 went round": "It only keeps the warp together, for ptxas.",
    r"bar\.warp\.sync.*end_work.*load_(queries|keys)": (
        "The planner refills a slot only when the keys' loader asks, three tiles later. By then "
        "all these lanes have signalled to that warp, or to a consumer that it has waited for."
    ),
    r"bar\.warp\.sync.*publish\(": (
        "Either of the two holds lane 0 back from the next tile, without which no reader gives "
        "this one back."
    ),
    r"cp\.async\.(commit|wait)_group.*load_queries": (
        "The consumers wait for the same copies through an mbarrier, so the block outlasts them."
    ),
    r"cp\.async\.wait_group.*\| wait_for_copies<0>\(\);$": (
        "All that is in flight is the zero fill of a tile past the last, which nothing touches."
    ),
}


def without(statement):
    """A wait ends at once, and a barrier that votes asks its own warp alone."""
    first, *_, last = f"{statement.operands},{statement.operands}".split(",")
    if "_wait" in statement.opcode:
        return replace(statement, opcode="setp.eq.u32", operands=f"{first}, 0, 0")
    if ".red." in statement.opcode:
        return replace(statement, opcode="vote.sync.any.pred", operands=f"{first}, {last}, -1")
    return replace(statement, opcode="nanosleep.u32", operands="0")


class Experiment:
    def __init__(self, name, monkeypatch):
        backend = name.partition("-")[0]
        self.sm, self.kernel, self.deleted, self.warps = SMS[backend], None, None, set()
        program, find_sources = launching._program, launching._sources

        def mutated(kernel):
            decoded = program(kernel)
            if self.deleted is None or kernel is not self.kernel:
                return decoded
            step = decode(without(kernel.nodes[self.deleted].statement))
            if step.effect is nothing:
                step = replace(step, effect=lambda wave: self.warps.add(int(wave.active.warps[0])))
            return lambda position: step if position == self.deleted else decoded(position)

        def remembered(kernel, origin):
            if f"{backend}_kernel" in kernel.name and self.kernel is None:
                self.kernel, self.sources = kernel, find_sources(kernel, origin)
            return find_sources(kernel, origin)

        monkeypatch.setattr(launching, "_program", mutated)
        monkeypatch.setattr(launching, "_sources", remembered)

        self.inputs = [Data(replace(case, options={"backend": backend})) for case in KERNELS[name]]
        for data in self.inputs:
            if name == "fa2-fp8":  # It has barriers for NaN that only some rows may see.
                data.v[0].view(torch.uint8)[-1] = 0xFF
        if name == "fa3-sparse":  # Tiles of many steps, second so as to meet lagging lanes.
            self.inputs.insert(1, self.inputs.pop())
            self.inputs[1].extras["block_mask"].fill_(True)
        self.results, self.executed = zip(*map(self.run, self.inputs), strict=True)

    def run(self, data, lagging_warp=None):
        with sim.device(self.sm, multiprocessors=1) as gpu:
            gpu.lagging_warp = lagging_warp
            out, _ = data.run("cpu")
        (launch,) = (launch for launch in gpu.launches if launch.kernel == self.kernel.name)
        return out, launch.executed

    def outcome_without(self, position):
        """If it is no fault, the result must be the very same."""
        self.deleted, self.warps = position, set()
        runs = zip(self.inputs, self.results, self.executed, strict=True)
        runs = [(data, result) for data, result, executed in runs if executed[position]]
        try:
            for data, result in runs:
                torch.testing.assert_close(
                    self.run(data)[0], result, rtol=0, atol=0, equal_nan=True
                )
            if self.kernel.nodes[position].statement.opcode == "bar.warp.sync":
                for data, _ in runs[:2]:
                    self.run(data, lagging_warp=min(self.warps))
        except sim.SimulationError as error:
            return error.code
        return "redundant" if runs else "not reached"

    def describe(self, position):
        """Its opcode, the line of source before its own, its own, and its callers'."""
        statement = self.kernel.nodes[position].statement
        own, *callers = self.sources.frames(statement.line)
        frames = own._replace(line=own.line - 1), own, *callers
        return " | ".join([statement.opcode, *map(self.sources.text, frames)])


@pytest.mark.parametrize("name", KERNELS)
def test_each_deleted_synchronisation_is_caught_or_redundant(name, monkeypatch):
    experiment = Experiment(name, monkeypatch)
    for warp in range(5):
        experiment.run(experiment.inputs[0], lagging_warp=warp)
    outcomes, unexplained = Counter(), []
    for position, node in enumerate(experiment.kernel.nodes):
        if node.statement and SYNCHRONISES.match(node.statement.opcode):
            outcomes[outcome := experiment.outcome_without(position)] += 1
            if outcome in ("redundant", "not reached", "unsupported"):
                text = f"{name}, {outcome}: {experiment.describe(position)}"
                reason = next((why for at, why in REDUNDANT.items() if re.search(at, text)), None)
                print(f"{text}\n    {reason}")
                unexplained += [text] * (reason is None or outcome != "redundant")
    print(f"{name}: {outcomes.total()} deletions, {dict(outcomes)}")
    assert not unexplained
