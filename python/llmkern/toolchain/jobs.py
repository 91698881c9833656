"""How many compilers to run at once."""

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from llmkern.runtime.errors import BuildError, RequestError
from llmkern.toolchain import cache, diagnostics, display
from llmkern.toolchain.process import Log, ToolFailure

_CGROUPS = Path("/sys/fs/cgroup")


def requested(option: str | int | None) -> int | None:
    """The number that the user gave, as an option or in `MAX_JOBS`."""
    source, text = ("The number of jobs", str(option))
    if option is None:
        source, text = "MAX_JOBS", os.environ.get("MAX_JOBS", "").strip()
        if not text:
            return None
    if not text.isdecimal() or int(text) < 1:
        raise RequestError(f"{source} is {text!r}.", fix="Give a whole number from 1 up.")
    return int(text)


def fitting(gb_per_job: float) -> int:
    """One for each core, unless the host's or the container's memory holds fewer."""
    return min(len(os.sched_getaffinity(0)), in_memory(gb_per_job))


def in_memory(gb_per_job: float) -> int:
    limits = cgroup_limits(Path("/proc/self/cgroup").read_text(), _CGROUPS)
    return max(1, int(min([psutil.virtual_memory().available, *limits]) / (gb_per_job * 2**30)))


def run_with_retries(run: Callable[[int], str], count: int, log: Log) -> str:
    """Call `run` with that many jobs, and again with half as many whenever a compiler is killed."""
    try:
        return run(count)
    except ToolFailure as failure:
        if diagnostics.lacked_disk(failure.output):
            failure.fix = f"Free some space under {cache.root()} and {tempfile.gettempdir()}."
        if not diagnostics.lacked_memory(failure.output):
            raise
        if count == 1:
            raise BuildError(
                "A compiler was killed while running alone, most likely for lack of memory.\n"
                f"Full log: {log.path}",
                fix="Give the machine or the container more memory.",
                code="out-of-memory",
            ) from None
    count //= 2
    display.say(f"A compiler was killed, most likely for lack of memory. Going on with -j{count}.")
    return run_with_retries(run, count, log)


def cgroup_limits(membership: str, mount: Path) -> Iterator[int]:
    """The memory limits of a process's cgroup and of those above it, in version 1 or 2."""
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        leaf = Path(group.lstrip("/"))
        for folder in (leaf, *leaf.parents):
            file = mount / controllers / folder / name
            if file.exists() and (limit := file.read_text().strip()).isdecimal():
                yield int(limit)
