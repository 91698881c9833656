"""Checking and timing the contenders of one case."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, isfinite
from statistics import median
from typing import Any, Literal

import torch
from torch import Tensor

from llmkern.bench.case import Call, Case, Contender
from llmkern.bench.clocks import HostClock
from llmkern.runtime.errors import KernelUnavailableError

Status = Literal["ok", "wrong", "refused", "missing", "failed", "not run"]

_CACHES_PER_LAP = 4  # So much is touched before an input comes round again.
_MOST_CALLS = 128  # In one graph.
_DETAIL_LENGTH = 300


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str = ""
    error: float | None = None  # The relative error of the worst row that was checked.
    seconds: float | None = None  # For one call: the median over the replays of a graph.
    spread: float | None = None  # Of those replays: the slowest less the fastest, over the median.
    eager_seconds: float | None = None


def measure(
    case: Case, field: Sequence[Contender], clock: HostClock, announce: Callable[[Contender], None]
) -> dict[str, Outcome]:
    """Raises if the device may be unfit for more: the last contender announced is to blame."""
    inputs = case.inputs(clock.device)
    judge = _Judge(*case.reference(*inputs), case.tolerance)
    clock.wait()

    outcomes: dict[str, Outcome] = {}
    entries: dict[Contender, _Entry] = {}
    for contender in field:
        announce(contender)
        entry = _enter(case, contender, inputs, judge, clock)
        if isinstance(entry, Outcome):
            outcomes[contender.name] = entry
        else:
            entries[contender] = entry

    # They take turns, so that a GPU that warms up or throttles treats them alike.
    for _ in range(clock.rounds):
        for contender, entry in entries.items():
            announce(contender)
            entry.samples.append(clock.time(entry.replay) / entry.calls)
    return outcomes | {contender.name: entry.outcome() for contender, entry in entries.items()}


@dataclass(frozen=True)
class _Judge:
    rows: Tensor
    expected: Tensor
    tolerance: float

    def error(self, result: Tensor) -> float:
        expected = self.expected.flatten(1)
        difference = result[self.rows].float().flatten(1) - expected
        return float((difference.norm(dim=1) / expected.norm(dim=1)).max())

    def objection(self, error: float, when: str) -> Outcome | None:
        if error <= self.tolerance:
            return None
        detail = f"{when}, a row's relative error is {error:.2g}; the limit is {self.tolerance:g}."
        return Outcome("wrong", detail, error if isfinite(error) else None)


class _Entry:
    """A graph of one contender's calls, which go round several copies of its inputs."""

    def __init__(self, call: Call, traffic: int, clock: HostClock) -> None:
        count = max(min(ceil(_CACHES_PER_LAP * clock.cache_bytes / traffic), _MOST_CALLS), 1)
        self._call = call
        self._copies = [call.arguments]
        self._copies += [tuple(x.clone() for x in call.arguments) for _ in range(count - 1)]
        # Were an output freed at once, the next would take its place, and never leave the L2.
        self._outputs: list[Any] = [None] * count

        self.calls = count
        laps = ceil(clock.least_seconds / clock.time_eagerly(self._work))
        self.calls *= max(min(laps, _MOST_CALLS // count), 1)
        self._eager_seconds = min(clock.time_eagerly(self._work) for _ in "12") / self.calls
        self.replay = clock.capture(self._work)
        self.samples: list[float] = []
        self.error = 0.0

    def _work(self) -> None:
        for index in range(self.calls):
            place = index % len(self._copies)
            self._outputs[place] = self._call.function(*self._copies[place])

    def replayed_result(self) -> Tensor:
        """A kernel that the capture missed would seem very fast, but leaves zeros here."""
        output = self._outputs[-1]
        for tensor in [output] if isinstance(output, Tensor) else output:
            tensor.zero_()
        self.replay()
        return self._call.result(self._outputs[-1])

    def outcome(self) -> Outcome:
        seconds = median(self.samples)
        spread = (max(self.samples) - min(self.samples)) / seconds
        return Outcome("ok", "", self.error, seconds, spread, self._eager_seconds)


def _enter(
    case: Case, contender: Contender, inputs: Sequence[Tensor], judge: _Judge, clock: HostClock
) -> _Entry | Outcome:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)  # They hold SDPA's reasons to refuse.
        try:
            call = contender.prepare(case, *inputs)
            with call.context():
                output = call.function(*call.arguments)
        except (ImportError, KernelUnavailableError) as error:
            return Outcome("missing", describe(error))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            clock.wait()  # If a kernel faulted, this was no refusal.
            return Outcome("refused", describe(error, *(str(item.message) for item in caught)))

    if objection := judge.objection(judge.error(call.result(output)), "Called directly"):
        return objection
    del output
    with call.context():
        entry = _Entry(call, case.traffic, clock)
        entry.error = judge.error(entry.replayed_result())
    return judge.objection(entry.error, "Replayed from a graph") or entry


def describe(error: BaseException, *notes: str) -> str:
    """On one line of bounded length. Of a compiler's or a dispatcher's pages, the start tells."""
    # SDPA also warns of each backend that it was told not to use.
    reasons = [note.partition(" (Triggered")[0] for note in notes]
    reasons = [reason for reason in reasons if not reason.endswith(("disabled.", "because:"))]
    text = " ".join([str(error).strip().partition("\n\n")[0] or type(error).__name__, *reasons])
    return " ".join(text.split())[:_DETAIL_LENGTH]
