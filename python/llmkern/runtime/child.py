"""Asking a script in another process, where a hang or a crash is an answer like any other."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

# The script's first argument. It opens each line that holds an answer, since libraries print too.
MARK = "llmkern-answer:"


@dataclass(frozen=True)
class Reply:
    answers: list[Any]
    failure: str  # How the process ended, such as "crashed with SIGSEGV"; empty if all went well.


def ask(script: str, *arguments: str, timeout: float, options: Sequence[str] = ()) -> Reply:
    """Run `script` with this Python and its `options`, for at most `timeout` seconds."""
    process = subprocess.Popen(
        [sys.executable, *options, script, MARK, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired as expired:
        output = expired.output or b""
    finally:
        if (status := process.poll()) is None:
            _abandon(process)
    lines = output.decode(errors="replace").splitlines()
    answers = answers_in(lines)
    if status is None:
        return Reply(answers, f"gave no answer within {timeout:g} s")
    if status < 0:
        return Reply(answers, f"crashed ({signal.strsignal(-status)})")
    last_words = "".join(f": {line}" for line in lines[-1:] if not line.startswith(MARK))
    return Reply(answers, f"exited with status {status}{last_words}" if status else "")


def answers_in(lines: Sequence[str]) -> list[Any]:
    return [json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK)]


def _abandon(process: subprocess.Popen[bytes]) -> None:
    os.killpg(process.pid, signal.SIGKILL)
    assert process.stdout
    process.stdout.close()
    # A process that is stuck inside the driver outlives SIGKILL.
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout=1)
