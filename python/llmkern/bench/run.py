"""Carrying out a plan within a budget of time, whatever its kernels do."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from time import monotonic

from llmkern.bench.case import Case, Contender
from llmkern.bench.measure import Outcome
from llmkern.bench.plan import Plan, Visit
from llmkern.bench.platform import Platform
from llmkern.bench.worker import Patience, Worker, WorkerLostError
from llmkern.runtime.errors import LlmkernError

_STRIKES = 2  # A contender that fails so often in a row on one kind of work gets no more of it.
_OUT_OF_TIME = Outcome("not run", "The time ran out before it.")
_STRUCK_OUT = Outcome("not run", f"It had failed on {_STRIKES} such shapes in a row.")
_SIMULATOR = Patience(600, 600, 600)  # It builds each kernel family on its first call.


@dataclass
class Results:
    plan: Plan
    platform: Platform
    outcomes: dict[Case, dict[str, Outcome]]  # Of every contender, whether or not it has run.
    seconds: float = 0.0


class Run:
    """A context in which `visits` fills `results` in."""

    def __init__(
        self, plan: Plan, budget: float, *, compiled: bool = True, patience: Patience | None = None
    ) -> None:
        self._plan = plan
        self._start = monotonic()
        self._deadline = self._start + budget
        self._patience = patience or (Patience() if plan.rehearse in (None, "cpu") else _SIMULATOR)
        self._strikes: Counter[tuple[str, tuple[str, ...]]] = Counter()
        self._worker: Worker | None = None
        self._outcomes: dict[Case, dict[str, Outcome]] = {}
        self.pending: list[Visit] = []
        for visit in plan.visits():
            excuses = {contender: _excuse(contender, compiled) for contender in visit.field}
            outcomes = {c.name: excuse or _OUT_OF_TIME for c, excuse in excuses.items()}
            self._outcomes.setdefault(visit.case, {}).update(outcomes)
            if field := tuple(c for c, excuse in excuses.items() if not excuse):
                self.pending.append(Visit(visit.case, field, visit.families))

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

    def visits(self) -> Iterator[Visit]:
        """Each, once it is done."""
        for visit in self.pending:
            if monotonic() < self._deadline:
                self._pay(visit)
                self.results.seconds = monotonic() - self._start
                yield visit

    def _pay(self, visit: Visit) -> None:
        outcomes, field = self._outcomes[visit.case], []
        for contender in visit.field:
            if self._strikes[contender.name, visit.families] < _STRIKES:
                field.append(contender)
            else:
                outcomes[contender.name] = _STRUCK_OUT

        while field:
            try:
                outcomes |= self._started().measure(visit.case, field, self._plan.seed)
            except WorkerLostError as loss:
                self._stop()
                if monotonic() >= self._deadline:
                    return
                for contender in [loss.culprit] if loss.culprit else list(field):
                    cause = str(loss) if loss.culprit else f"The inputs could not be made. {loss}"
                    outcomes[contender.name] = Outcome("failed", cause)
                    self._strikes[contender.name, visit.families] += 1
                    field.remove(contender)
            else:
                for contender in field:
                    del self._strikes[contender.name, visit.families]
                return

    def _started(self) -> Worker:
        if self._worker is None:
            self._worker = Worker(self._plan.rehearse, self._patience, self._deadline)
        return self._worker

    def _stop(self) -> None:
        if self._worker:
            self._worker.stop()
            self._worker = None


def _excuse(contender: Contender, compiled: bool) -> Outcome | None:
    if find_spec(contender.module) is None:
        return Outcome("missing", "It is not installed.")
    if contender.compiles and not compiled:
        return Outcome("not run", "--no-compiled leaves it out.")
    return None
