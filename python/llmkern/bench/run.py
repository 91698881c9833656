"""Carrying out a plan within a budget of time, whatever its kernels do."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from time import monotonic

from llmkern.bench.case import Case, Contender
from llmkern.bench.measure import Outcome
from llmkern.bench.plan import Plan, Task
from llmkern.bench.platform import Platform
from llmkern.bench.worker import Timeouts, Worker, WorkerLostError
from llmkern.runtime.errors import LlmkernError

# A contender that fails so often in a row on one kind of work gets no more of it.
_MOST_FAILURES = 2
_OUT_OF_TIME = Outcome("not run", "The time ran out before it.")
_FAILED_TOO_OFTEN = Outcome("not run", f"It had failed on {_MOST_FAILURES} such shapes in a row.")
_SIMULATOR = Timeouts(600, 600, 600)  # It builds each kernel family on its first call.


@dataclass
class Results:
    plan: Plan
    platform: Platform
    outcomes: dict[Case, dict[str, Outcome]]  # Of every contender, whether or not it has run.
    seconds: float = 0.0


class Run:
    """A context in which `tasks` fills `results` in."""

    def __init__(
        self, plan: Plan, budget: float, *, compiled: bool = True, timeouts: Timeouts | None = None
    ) -> None:
        self._plan = plan
        self._start = monotonic()
        self._deadline = self._start + budget
        self._timeouts = timeouts or (Timeouts() if plan.rehearse in (None, "cpu") else _SIMULATOR)
        self._failures: Counter[tuple[str, tuple[str, ...]]] = Counter()
        self._worker: Worker | None = None
        self._outcomes: dict[Case, dict[str, Outcome]] = {}
        self.pending: list[Task] = []
        for task in plan.tasks():
            reasons = {c: _reason_to_skip(c, compiled) for c in task.contenders}
            outcomes = {c.name: reason or _OUT_OF_TIME for c, reason in reasons.items()}
            self._outcomes.setdefault(task.case, {}).update(outcomes)
            if contenders := tuple(c for c, reason in reasons.items() if not reason):
                self.pending.append(Task(task.case, contenders, task.families))

    def __enter__(self) -> "Run":
        try:
            self.results = Results(self._plan, self._started().describe_platform(), self._outcomes)
        except BaseException as error:
            self._stop()
            if not isinstance(error, WorkerLostError):
                raise
            if monotonic() >= self._deadline:
                raise LlmkernError(
                    "The time ran out before the first shape.", fix="Give it a larger --budget."
                ) from None
            raise LlmkernError(
                f"The benchmark's process could not start. {error}", fix="Run `llmkern doctor`."
            ) from None
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def tasks(self) -> Iterator[Task]:
        """Each, once it is done."""
        for task in self.pending:
            if monotonic() < self._deadline:
                self._measure(task)
                self.results.seconds = monotonic() - self._start
                yield task

    def _measure(self, task: Task) -> None:
        outcomes, contenders = self._outcomes[task.case], []
        for contender in task.contenders:
            if self._failures[contender.name, task.families] < _MOST_FAILURES:
                contenders.append(contender)
            else:
                outcomes[contender.name] = _FAILED_TOO_OFTEN

        while contenders:
            try:
                outcomes |= self._started().measure(task.case, contenders, self._plan.seed)
            except WorkerLostError as loss:
                self._stop()
                if monotonic() >= self._deadline:
                    return
                for contender in [loss.culprit] if loss.culprit else list(contenders):
                    cause = str(loss) if loss.culprit else f"The inputs could not be made. {loss}"
                    outcomes[contender.name] = Outcome("failed", cause)
                    self._failures[contender.name, task.families] += 1
                    contenders.remove(contender)
            else:
                for contender in contenders:
                    del self._failures[contender.name, task.families]
                return

    def _started(self) -> Worker:
        if self._worker is None:
            self._worker = Worker(self._plan.rehearse, self._timeouts, self._deadline)
        return self._worker

    def _stop(self) -> None:
        if self._worker:
            self._worker.stop()
            self._worker = None


def _reason_to_skip(contender: Contender, compiled: bool) -> Outcome | None:
    if find_spec(contender.module) is None:
        return Outcome("missing", "It is not installed.")
    if contender.compiles and not compiled:
        return Outcome("not run", "--no-compiled leaves it out.")
    return None
