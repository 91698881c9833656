"""A run, with real worker processes that crash and hang."""

from llmkern.bench import groups, plan
from llmkern.bench.case import Contender
from llmkern.bench.run import Run
from llmkern.bench.worker import Timeouts
from support import contenders
from support.contenders import Doubling

GOOD = Contender("good", contenders.double)


def carry_out(*cases, budget=300, **options):
    group = groups.Group("doubling", ("double",), lambda random: list(cases), speedup=1)
    with Run(plan.Plan({group: list(cases)}, (), 0, "cpu", True), budget, **options) as run:
        list(run.tasks())
    return [run.results.outcomes[case] for case in cases]


def test_a_crash_a_hang_and_a_late_fault_each_cost_only_their_own_figure():
    field = (
        GOOD,
        Contender("crashing", contenders.crash),
        Contender("llmkern", contenders.hang),
        Contender("faulting", contenders.fault_later),
        Contender("absent", contenders.double, module="no_such_peer"),
        Contender("last", contenders.double),
    )
    (outcomes,) = carry_out(Doubling(field), timeouts=Timeouts(ours=0.2))
    assert {name: (outcome.status, outcome.detail) for name, outcome in outcomes.items()} == {
        "good": ("ok", ""),
        "crashing": ("failed", "It crashed (Killed)."),
        "llmkern": ("failed", "It gave no answer within 0.2 s."),
        "faulting": ("failed", "StopIteration"),
        "absent": ("missing", "It is not installed."),
        "last": ("ok", ""),
    }


def test_two_failures_in_a_row_end_a_contenders_turns():
    field = GOOD, Contender("shaky", contenders.crash_on_even_rows)
    results = carry_out(*(Doubling(field, rows) for rows in (2, 3, 4, 6, 7)))
    shaky = [outcomes["shaky"].status for outcomes in results]
    assert shaky == ["failed", "ok", "failed", "failed", "not run"]
    assert {outcomes["good"].status for outcomes in results} == {"ok"}


def test_a_run_ends_with_its_budget_and_says_what_it_did_not_reach():
    carry_out(Doubling((GOOD,)))  # From now on, workers start at once.
    slow = Contender("slow", contenders.hang, compiles=True, late=True)
    for outcomes in carry_out(Doubling((slow, GOOD), 1), Doubling((slow, GOOD), 2), budget=4):
        assert outcomes["good"].status == "ok"
        assert outcomes["slow"].status == "not run"
        assert "time ran out" in outcomes["slow"].detail


def test_every_group_has_a_turn_before_any_has_a_second():
    whole = plan.make(groups.GROUPS)
    tasks = whole.tasks()
    firsts = {cases[0] for cases in whole.groups.values()}
    early = [task.case for task in tasks[: len(whole.ceilings) + len(firsts)]]
    assert set(early) == {*whole.ceilings, *firsts}
    pairs = [(task.case, contender.name) for task in tasks for contender in task.contenders]
    assert len(pairs) == len(set(pairs))


def test_the_portable_kernel_alone_meets_only_torchs_fa2():
    tasks = plan.make(groups.select(["prefill-fa2"])).tasks()
    names = {contender.name for task in tasks if task.families for contender in task.contenders}
    assert names == {"llmkern/fa2", "torch-flash", "torch-flash/varlen"}
