"""Stands in for nvcc, gcc and g++: `launcher.py SETTINGS TOOL ARGUMENT...`.

Whatever build system calls it, a compile gets the targets asked for, goes through ccache, waits for
a free job, and adds a line to the journal. A link gets the portable C++ runtime.
"""

import fcntl
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

if __package__:
    from . import gencode
else:
    import gencode  # type: ignore[import-not-found, no-redef]

_SOURCE = re.compile(r"[^-].*\.(cu|c|cc|cpp|cxx|c\+\+|C)")
_PROBE = re.compile(r"CMakeScratch|CMakeTmp|CompilerId")  # CMake trying the compiler out.
_COMPILES = {"-c", "--compile", "-dc", "--device-c", "-dw"}
# With these, nvcc makes no program or library, and the project needs exactly what it asked for.
_AS_TYPED = {
    "-ptx",
    "--ptx",
    "-cubin",
    "--cubin",
    "-optix-ir",
    "--optix-ir",
    "-E",
    "-V",
    "--version",
}
# The host compiler is ours, and so is the number of nvcc's threads: each takes a job's memory.
_OVERRULED = re.compile(r"(?:-ccbin|--compiler-bindir|--threads|-t)(=.*|(?<=-t)\d+)?")
# One spelling for every torch, and never -MMD, which would hide system headers from ccache.
_RESPELT = {
    "-MMD": "-MD",
    "--generate-dependencies-with-compile": "-MD",
    "--dependency-output": "-MF",
}
_KILLED = -9, 137, 255  # The last is ccache's status for it.


def for_nvcc(arguments: Sequence[str], asked: Sequence[str], cxx: str) -> tuple[list[str], str]:
    """The arguments to run with, and the file's own target if it serves no GPU asked for."""
    kept = [f"-ccbin={cxx}"]
    words = iter(arguments)
    for word in words:
        if not (option := _OVERRULED.fullmatch(word)):
            kept.append(word)
        elif not option[1]:
            next(words, "")
    if _AS_TYPED.intersection(kept):
        return kept, ""
    own, others = gencode.split(kept)
    chosen = gencode.choose(asked, own)
    lto = any(re.search(r"\blto_\d", word) for word in kept)
    # The rest of the project may call into a file for another GPU, so it has to be compiled.
    return [*others, *gencode.flags(chosen or own[:1], lto=lto)], "" if chosen else own[0]


def substituted(
    tool: str, arguments: Sequence[str], rules: Sequence[dict[str, str]]
) -> tuple[list[str], list[str]]:
    """The arguments after those substitutions, and what the user is to be told of them."""
    text, reports = "\0".join([tool, *arguments]), []
    for rule in rules:
        if rule["only_with"] in text:
            text, count = re.subn(rule["pattern"], rule["replacement"], text)
            if count and rule["report"]:
                reports.append(rule["report"])
    return text.split("\0")[1:], reports


def for_ccache(arguments: Sequence[str], aliases: dict[str, str]) -> list[str]:
    """Have the compiler list the headers that it read, by paths that every Python shares."""
    words = [_RESPELT.get(word, word) for word in arguments]
    for path, alias in aliases.items():
        words = [word.removesuffix(path) + alias if word.endswith(path) else word for word in words]
    if "-MD" not in words and "-o" in words[:-1]:
        words = ["-MD", "-MF", f"{words[words.index('-o') + 1]}.d", *words]
    return words


@contextmanager
def _one_job(folder: Path) -> Iterator[None]:
    """Many projects choose their own number of jobs, so the limit is kept here."""
    for slot in cycle(range(int(os.environ.get("LLMKERN_JOBS", "1")))):
        with (folder / f"job-{slot}.lock").open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.05)
                continue
            yield
            return


def main(settings: dict[str, Any], tool: str, arguments: list[str]) -> int:
    if tool == "nvcc":
        # ccache ignores these variables, so they may hold only what leaves the object as it is.
        before, after = (os.environ.pop(f"NVCC_{end}_FLAGS", "") for end in ("PREPEND", "APPEND"))
        arguments = [*shlex.split(before), *arguments, *shlex.split(after)]
        os.environ["NVCC_APPEND_FLAGS"] = f"--threads={os.environ.get('LLMKERN_NVCC_THREADS', 1)}"
    arguments, reports = substituted(tool, arguments, settings["substitutions"])
    if tool == "nvcc":
        arguments, own_target = for_nvcc(arguments, settings["targets"], settings["tools"]["g++"])
        if own_target:
            reports.append(f"Written for another GPU, and compiled for its sm{own_target}")
    sources = [word for word in arguments if _SOURCE.fullmatch(word)]
    command = [settings["tools"][tool]]
    if _COMPILES.intersection(arguments):
        for flag in settings["tuning"]:
            command += ["-Xcompiler", flag] if tool == "nvcc" else [flag]
        command = [*settings["ccache"], *command, *for_ccache(arguments, settings["aliases"])]
    elif any(not word.startswith("-") for word in arguments):
        command += *settings["link"], *arguments
    else:
        command += arguments
    if _PROBE.search(" ".join([str(Path.cwd()), *arguments])) or not (sources or "-o" in arguments):
        os.environ.pop("CCACHE_STATSLOG", None)
        os.execv(command[0], command)

    journal = Path(settings["journal"])
    with _one_job(journal.parent):
        done = subprocess.run(command, stderr=subprocess.PIPE, check=False)
    messages = done.stderr.decode(errors="replace")
    if done.returncode in _KILLED and not messages.strip():
        messages = "Killed\n"
    sys.stderr.write(messages)
    step = {
        "tool": tool,
        "source": str(Path(sources[0]).resolve()) if sources else "",
        "reports": reports,
        "failure": messages or "It printed nothing." if done.returncode else "",
    }
    with journal.open("ab", buffering=0) as file:
        file.write(json.dumps(step).encode() + b"\n")
    return int(done.returncode != 0)


if __name__ == "__main__":
    sys.exit(main(json.loads(Path(sys.argv[1]).read_bytes()), sys.argv[2], sys.argv[3:]))
