"""What a command costs, by GNU time (Debian's package `time`).

A child's ru_maxrss begins at its parent's peak, so Python cannot measure its own children's memory.
"""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Cost:
    """Of all the commands that it has run."""

    seconds: float = 0
    cpu_seconds: float = 0
    megabytes: int = 0  # Of the largest single process.

    def run(self, *command: str | Path, **options: Any) -> str:
        """The command's output. The options are those of `subprocess.run`."""
        with tempfile.NamedTemporaryFile("r") as report:
            timed = ["time", "--quiet", "--format=%e %U %S %M", f"--output={report.name}", *command]
            output = subprocess.run(timed, stdout=subprocess.PIPE, text=True, **options).stdout
            wall, user, system, kibibytes = map(float, report.read().split())
        self.seconds += wall
        self.cpu_seconds += user + system
        self.megabytes = max(self.megabytes, round(kibibytes * 1024 / 1e6))
        return output

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} CPU s), {self.megabytes} MB"
