"""A plan as text, as a table for the docs, and as a CI workflow's matrix."""

from collections.abc import Sequence

from llmkern.project.plan import Row


def text(rows: Sequence[Row]) -> str:
    lines = []
    for row in rows:
        for variant in row.variants:
            lines.append(f"{variant.name:<12} {variant.target!s:<8} {', '.join(variant.kernels)}")
            lines += (f"{'':21} without {name}: {why}" for name, why in variant.skipped.items())
        lines += (f"CUDA {row.cuda}: {note}" for note in row.notes)
    return "\n".join(lines)


def markdown(rows: Sequence[Row]) -> str:
    """Each cell has a target, and the kernels that only some variants hold."""
    variants = [variant for row in rows for variant in row.variants]
    sms = sorted({variant.target.sm for variant in variants})
    common = [name for name in variants[0].kernels if all(name in v.kernels for v in variants)]
    table = [["CUDA", *(f"sm{sm}" for sm in sms)], ["---"] * (1 + len(sms))]
    for row in rows:
        cells = {
            v.target.sm: " + ".join(
                [str(v.target), *(f"`{k}`" for k in v.kernels if k not in common)]
            )
            for v in row.variants
        }
        table.append([str(row.cuda), *(cells.get(sm, "") for sm in sms)])
    lines = [f"| {' | '.join(cells)} |" for cells in table]
    if common:
        lines += "", f"Every variant holds {', '.join(f'`{name}`' for name in common)}."
    return "\n".join(lines)


def github(rows: Sequence[Row]) -> dict[str, object]:
    jobs = [
        {
            "cuda": str(row.cuda),
            "arch": ",".join(str(variant.target) for variant in row.variants),
            "label": row.label,
        }
        for row in rows
    ]
    return {"include": jobs}
