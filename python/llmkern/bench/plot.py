"""A report as a picture: each shape's speedup, and its share of the nearer ceiling."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from llmkern.bench.groups import FLOOR, GROUPS
from llmkern.bench.report import Json
from llmkern.runtime.errors import RequestError

_FORMATS = ".png", ".svg", ".pdf"


def check(path: Path) -> None:
    """Raise now whatever would keep `draw` from working after the run."""
    if path.suffix.lower() not in _FORMATS:
        raise RequestError(
            f"A plot's format goes by its file's name, and {path.name!r} names none.",
            fix=f"End the name in {' or '.join(_FORMATS)}.",
        )
    if find_spec("matplotlib") is None:
        raise RequestError(
            "--plot needs matplotlib, which llmkern's extra `bench` holds.",
            fix="pip install matplotlib",
        )


def draw(report: Json, path: Path) -> None:
    from matplotlib.figure import Figure

    groups = report["groups"]
    figure = Figure(figsize=(11, 2 + 0.36 * len(groups)), layout="constrained")
    speedups, shares = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    goals = {group.name: group for group in GROUPS}
    for row, group in enumerate(groups):
        shapes, goal = group["shapes"], goals[group["name"]]
        _row(speedups, row, [s["speedup"] for s in shapes], group["speedup"], goal.speedup)
        nearer = [max(s["bandwidth_share"] or 0, s["matmul_share"] or 0) for s in shapes]
        _row(shares, row, nearer, None, goal.bandwidth)

    speedups.set_yticks(range(len(groups)), [f"{g['name']}: {g['verdict']}" for g in groups])
    speedups.set_ylim(len(groups) - 0.5, -0.5)
    speedups.axvline(1, color="black", linewidth=0.8)
    speedups.axvline(FLOOR, color="black", linewidth=0.8, linestyle=":")
    speedups.set_xscale("log", base=2)
    speedups.xaxis.set_major_formatter("{x:g}x")
    speedups.set_xlabel("Speed over the fastest peer's")
    shares.set_xlim(left=0)
    shares.xaxis.set_major_formatter("{x:.0%}")
    shares.set_xlabel("Share of the nearer ceiling")
    figure.legend(*speedups.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    title = f"llmkern on {report['device']}, torch {report['versions']['torch']}"
    figure.suptitle(report["notice"] or title, parse_math=False)
    figure.savefig(path, dpi=120)


def _row(axes: Any, row: int, values: list[Any], mean: float | None, goal: float | None) -> None:
    styles: dict[str, tuple[list[Any], dict[str, Any]]] = {
        "one shape": (values, {"marker": "o", "color": "tab:blue", "alpha": 0.45}),
        "geometric mean": ([mean], {"marker": "D", "color": "black"}),
        "target": ([goal], {"marker": "|", "color": "tab:red", "s": 260, "linewidth": 2}),
    }
    for label, (points, style) in styles.items():
        known = [point for point in points if point]
        axes.scatter(known, [row] * len(known), label=None if row else label, **style)
