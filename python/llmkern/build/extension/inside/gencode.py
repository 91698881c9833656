"""Which targets nvcc compiles a file for. A target is written as nvcc ends it: 80, 90a or 120f."""

import re
from collections.abc import Sequence

_OPTION = re.compile(
    r"(-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code)(?:=(.*))?"
)


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The targets that nvcc's arguments name, and the other arguments."""
    targets, others = list[str](), list[str]()
    words = iter(arguments)
    for word in words:
        if option := _OPTION.fullmatch(word):
            targets += re.findall(r"(?:sm|compute|lto)_(\d+[af]?)", option[2] or next(words, ""))
        else:
            others.append(word)
    return sorted(set(targets), key=_rank), others


def serving(asked: str, own: Sequence[str]) -> str | None:
    """What to compile for `asked`, of a file for which its project names the targets `own`.

    Plain code compiles for every later GPU too. Code for 90a uses what only that chip has, and
    code for 100f what only that family has. None means that the file is not for this GPU.
    """
    sm = _sm(asked)
    special = [
        target
        for target in own
        if target == f"{sm}a"
        or (target.endswith("f") and _sm(target) // 10 == sm // 10 and _sm(target) <= sm)
    ]
    if special:
        return asked if asked in special else max(special, key=_rank)
    if not own or any(target.isdecimal() and _sm(target) <= sm for target in own):
        return asked
    return None


def choose(asked: Sequence[str], own: Sequence[str]) -> list[str]:
    """The targets that serve `asked`. It is empty if the file is for other GPUs altogether."""
    return sorted({found for target in asked if (found := serving(target, own))}, key=_rank)


def flags(targets: Sequence[str], *, lto: bool = False) -> list[str]:
    kind = "lto" if lto else "sm"
    return [f"-gencode=arch=compute_{target},code={kind}_{target}" for target in targets]


def _sm(target: str) -> int:
    return int(target.rstrip("af"))


def _rank(target: str) -> tuple[int, int]:
    return _sm(target), ["", "f", "a"].index(target.lstrip("0123456789"))
