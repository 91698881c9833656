"""The process that measures. A fault spoils CUDA for a process, and a hung kernel never returns."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any

import torch

from llmkern.bench import platform
from llmkern.bench.case import Case, Contender
from llmkern.bench.clocks import HostClock
from llmkern.bench.measure import Outcome, describe, measure
from llmkern.runtime.errors import LlmkernError


@dataclass(frozen=True)
class Timeouts:
    """How many seconds one step may take before it counts as hung."""

    ours: float = 30
    peer: float = 90  # cuDNN loads its libraries and builds a kernel.
    compiler: float = 240

    def of(self, contender: Contender | None) -> float:
        if contender is None or contender.compiles:
            return self.compiler
        return self.ours if contender.is_ours else self.peer


class WorkerLostError(Exception):
    """The process is gone. `culprit` is the contender that was running in it, if any was."""

    def __init__(self, detail: str, culprit: Contender | None) -> None:
        super().__init__(detail)
        self.culprit = culprit


class Worker:
    def __init__(self, rehearse: str | None, timeouts: Timeouts, deadline: float) -> None:
        self._timeouts, self._deadline = timeouts, deadline
        # A new worker is a fork of a process that has imported torch and has not touched CUDA.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, rehearse))
        self._process.start()
        theirs.close()

    def describe_platform(self) -> platform.Platform:
        answer: platform.Platform = self._ask(None, ())
        return answer

    def measure(self, case: Case, contenders: Sequence[Contender], seed: int) -> dict[str, Outcome]:
        answer: dict[str, Outcome] = self._ask((case, contenders, seed), contenders)
        return answer

    def stop(self) -> None:
        assert self._process.pid
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # With the compilers that it started.
        self._process.kill()
        self._process.join(timeout=10)  # One that is stuck inside the driver outlives SIGKILL.
        self._pipe.close()

    def _ask(self, request: object, contenders: Sequence[Contender]) -> Any:
        running = None
        try:
            self._pipe.send(request)
            while True:
                timeout = self._timeouts.of(running)
                if not self._pipe.poll(max(min(timeout, self._deadline - monotonic()), 0)):
                    raise WorkerLostError(f"It gave no answer within {timeout:g} s.", running)
                kind, content = self._pipe.recv()
                if kind == "running":
                    running = contenders[content]
                elif kind == "broke":
                    raise WorkerLostError(content, running)
                elif kind == "cannot start":
                    raise content
                else:
                    return content
        except (EOFError, ConnectionError):
            self._process.join(timeout=10)
            status = self._process.exitcode or 0
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise WorkerLostError(f"It crashed ({cause}).", running) from None


def _serve(pipe: Connection, rehearse: str | None) -> None:
    os.setsid()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.dup2(2, 1)  # What libraries print must not spoil the JSON.
    request = pipe.recv()  # First, so that the request cannot meet a closed pipe.
    try:
        with platform.opened(rehearse) as (description, clock):
            while True:
                if request is None:
                    pipe.send(("answer", description))
                else:
                    pipe.send(("answer", _measure(pipe, clock, *request)))
                request = pipe.recv()
    except EOFError:
        pass
    except Exception as error:
        is_explained = request is None and isinstance(error, LlmkernError)
        pipe.send(("cannot start", error) if is_explained else ("broke", describe(error)))


def _die_with_parent() -> None:
    """Or a hung kernel would keep the GPU after the command is killed."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)


def _measure(
    pipe: Connection, clock: HostClock, case: Case, contenders: Sequence[Contender], seed: int
) -> dict[str, Outcome]:
    torch.manual_seed(seed)
    return measure(
        case, contenders, clock, lambda next_up: pipe.send(("running", contenders.index(next_up)))
    )
