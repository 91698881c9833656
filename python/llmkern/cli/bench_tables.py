"""Showing a benchmark. The targets come last, where the end of a long log still has them."""

import json
from collections.abc import Sequence

from llmkern.bench.case import OURS
from llmkern.bench.plan import Plan, Task
from llmkern.bench.report import Json
from llmkern.bench.run import Run
from llmkern.cli.reports import line, table
from llmkern.toolchain.display import say

_ALIKE = 40  # Reasons that share so many first characters differ only in their figures.


def show_plan(plan: Plan, as_json: bool) -> None:
    names = {group: [case.name for case in cases] for group, cases in plan.groups.items()}
    if as_json:
        listed = [{"name": g.name, "goal": g.goal, "shapes": shapes} for g, shapes in names.items()]
        print(json.dumps(listed, indent=2))
        return
    for group, shapes in names.items():
        line(f"{group.name}: {group.goal}", "bold")
        table([[shape] for shape in shapes], indent="  ")


def show_progress(run: Run, task: Task, count: int) -> None:
    results = run.results
    cells = []
    for contender in task.contenders:
        outcome = results.outcomes[task.case][contender.name]
        is_timed = outcome.seconds and results.platform.measured
        cells.append(f"{contender.name} {_micro(outcome.seconds) if is_timed else outcome.status}")
    say(f"{count}/{len(run.pending)} {results.seconds:.0f}s {task.case.name}: {', '.join(cells)}")


def show(report: Json) -> None:
    if report["notice"]:
        line(report["notice"] + "\n", "bold yellow")
    for group in report["groups"]:
        _show_shapes(group)
    _show_absences(report)

    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    line(f"{report['seconds']:.0f} s on {report['device']}; {versions}")
    if report["measured"]:
        rates = {name: _figure(rate and rate / 1e12, "{:.4g}") for name, rate in _rates(report)}
        line(
            f"Ceilings: copy {rates['copy']} TB/s; 16-bit matmul {rates['16-bit matmul']} and "
            f"8-bit matmul {rates['8-bit matmul']} TFLOP/s"
        )
    line()
    header = "Group", "Target", "Shapes", "Speedup", "Worst", "Of copy", "Of target", "Verdict"
    table([header, *map(_target_row, report["groups"])])
    if report["notice"]:
        line("\n" + report["notice"], "bold yellow")


def _rates(report: Json) -> list[tuple[str, float | None]]:
    return [item for item in report["ceilings"].items() if item[0] != "contenders"]


def _show_shapes(group: Json) -> None:
    header = group["name"], "Ours", "Eager", "Fastest peer", "", "Speedup", "Of copy", "Of matmul"
    table([header, *map(_shape_row, group["shapes"])])
    line()


def _shape_row(shape: Json) -> Sequence[str]:
    peer = shape["fastest_peer"]
    return (
        f"  {shape['name']}",
        _micro(shape["seconds"]),
        _micro(shape["eager_seconds"]),
        peer or "-",
        _micro(peer and shape["contenders"][peer]["seconds"]),
        _figure(shape["speedup"], "{:.2f}x"),
        _figure(shape["bandwidth_share"], "{:.0%}"),
        _figure(shape["matmul_share"], "{:.0%}"),
    )


def _target_row(group: Json) -> Sequence[str]:
    timed = sum(shape["seconds"] is not None for shape in group["shapes"])
    return (
        group["name"],
        group["goal"],
        f"{timed}/{len(group['shapes'])}",
        _figure(group["speedup"], "{:.2f}x"),
        _figure(group["worst_speedup"], "{:.2f}x"),
        _figure(group["bandwidth_share"], "{:.0%}"),
        _figure(group["achieved"] and group["achieved"] / group["target"], "{:.1%}"),
        group["verdict"],
    )


def _show_absences(report: Json) -> None:
    """Each contender that has no time for some shape, once for each kind of reason."""
    fields = dict(report["ceilings"]["contenders"])
    for shape in (shape for group in report["groups"] for shape in group["shapes"]):
        fields[shape["name"]] = fields.get(shape["name"], {}) | shape["contenders"]
    absences: dict[tuple[str, str, str], list[tuple[str, str]]] = {}
    for shape, field in fields.items():
        for name, outcome in field.items():
            if (status := outcome["status"]) != "ok":
                kind = name, status, outcome["detail"][:_ALIKE]
                absences.setdefault(kind, []).append((shape, outcome["detail"]))
    for kind in sorted(absences, key=lambda kind: (kind[0].startswith(OURS), kind)):
        (shape, detail), *others = absences[kind]
        more = f" and {len(others)} more" if others else ""
        line(f"{kind[0]}: {kind[1]} for {shape}{more}. {detail}")
    if absences:
        line()


def _micro(seconds: float | None) -> str:
    return _figure(seconds and seconds * 1e6, "{:.1f} us")


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)
