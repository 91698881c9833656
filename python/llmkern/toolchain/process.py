"""Running a build's tools, with their output in a log that outlives only a failure."""

import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from llmkern.runtime.errors import BuildError
from llmkern.toolchain import cache
from llmkern.toolchain.diagnostics import excerpt
from llmkern.toolchain.display import Advance

_PROGRESS = re.compile(r"\[ *(\d+)(?:/(\d+)|%)\]")  # As ninja and as make count.


class ToolFailure(BuildError):
    """A tool exited with an error. `output` is all that it printed."""

    output = ""


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.failed = False

    def run(
        self,
        doing: str,
        command: Sequence[str | Path],
        *,
        cwd: str | Path | None = None,
        env: Mapping[str, str] | None = None,
        advance: Advance | None = None,
        fix: str = "",
    ) -> str:
        """Run `command` and return its output, less lines of progress like `[3/20]` or `[15%]`."""
        words = [str(word) for word in command]
        lines = []
        with (
            self.path.open("a", encoding="utf-8", buffering=1) as log,
            subprocess.Popen(
                words,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            ) as process,
        ):
            try:
                log.write(f"$ {shlex.join(words)}\n")
                for line in process.stdout or ():
                    log.write(line)
                    if not (step := _PROGRESS.match(line)):
                        lines.append(line)
                    elif advance:
                        advance(int(step[1]), int(step[2] or 100))
            except BaseException:
                process.terminate()
                process.wait()
                raise
        output = "".join(lines)
        self.failed = process.returncode != 0
        if self.failed:
            failure = ToolFailure(
                f"{doing} failed:\n\n{excerpt(output)}\n\nFull log: {self.path}", fix=fix
            )
            failure.output = output
            raise failure
        return output


@contextmanager
def open_log() -> Iterator[Log]:
    folder = cache.folder("logs")
    prefix = time.strftime("llmkern-%Y%m%d-%H%M%S-")
    with tempfile.NamedTemporaryFile(
        dir=folder, prefix=prefix, suffix=".log", delete=False
    ) as file:
        log = Log(Path(file.name))
    try:
        yield log
    finally:
        if not log.failed:
            log.path.unlink()
