"""Reading `quirks.toml`, the table of what projects need to be told."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from llmkern.runtime.targets import Target
from llmkern.toolchain.toml_file import read_toml


@dataclass(frozen=True)
class Quirk:
    when: str = ""
    project: str = ".*"
    variables: Mapping[str, str] = field(default_factory=dict)
    cmake: Sequence[str] = ()  # Arguments for CMake.
    requires: Sequence[str] = ()  # More build requirements.
    oldest_sm: int = 0
    memory_gb: int = 0  # That one compiler takes.
    why: str = ""

    def __str__(self) -> str:
        given = [*(f"{k}={v}" for k, v in self.variables.items()), *self.cmake, *self.requires]
        return f"With {' '.join(given)}: otherwise {self.why}." if given and self.why else ""


def applying(name: str, build_files: str, targets: Sequence[Target]) -> Iterator[Quirk]:
    """The quirks of the project `name`, whose build files hold that text, with blanks filled in."""
    gpus = {
        "sms": ";".join(str(target.sm) for target in targets),
        "capabilities": ";".join(str(target.sm / 10) for target in targets),
    }
    for row in read_toml(Path(__file__).with_name("quirks.toml"))["quirk"]:
        quirk = Quirk(**row)
        found = sorted(set(re.findall(quirk.when or "^", build_files)))
        if found and re.fullmatch(quirk.project, name):
            variables = {
                variable.format(match=match): value.format(**gpus)
                for match in found
                for variable, value in quirk.variables.items()
            }
            requires = {need.format(match=match) for match in found for need in quirk.requires}
            cmake = [argument.format(**gpus) for argument in quirk.cmake]
            yield replace(quirk, variables=variables, cmake=cmake, requires=sorted(requires))
