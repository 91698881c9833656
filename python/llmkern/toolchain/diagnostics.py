"""Reading a failed tool's output: what to show of it, and whether the machine is to blame."""

import re

_EXCERPT_LINES = 30
_LINE_WIDTH = 400
_CONTEXT_WIDTH = 200

# ninja's report of a step: its status, its command, and what that printed.
_STEP = re.compile(r"^FAILED: (.*)\n.*\n((?:(?!FAILED: |ninja: ).*\n)*)", re.M)
_SOURCE_ERROR = re.compile(r"^\S.*?(\(\d+\)|:\d+): (fatal |catastrophic )?error\b", re.M)
_INSTANTIATION = re.compile(r"\s+(detected during )?instantiation of |.*: +required from ")
# Each is a tool's own whole message. Diagnostics start with a place, and quoted source is indented.
_OUT_OF_MEMORY = re.compile(
    r"^(Killed$"
    r"|[^\s:]+: (fatal error|internal compiler error): (Killed|ld terminated with signal 9)"
    r"|nvcc error +: '.*' died due to signal 9"
    r"|([^\s:]+: |LLVM ERROR: |Catastrophic error: )?(out of memory|(virtual )?memory exhausted)"
    r"|\w+ fatal +: Memory allocation failure"
    r"|terminate called after throwing an instance of 'std::bad_alloc')",
    re.M,
)
_FULL_DISK = re.compile(r"^(?!.*error: (#error|static assert))\S.*: No space left on device", re.M)


def lacked_memory(output: str) -> bool:
    """Whether a compiler was killed or could not allocate, and no other step failed by itself."""
    steps = _STEP.findall(output) or [("", output)]
    return all(
        # The shell's status for SIGKILL is 137, and ccache's is 255 with no message.
        "[code=137]" in status
        or ("[code=255]" in status and not printed.strip())
        or (_OUT_OF_MEMORY.search(printed) and not _SOURCE_ERROR.search(printed))
        for status, printed in steps
    )


def lacked_disk(output: str) -> bool:
    return bool(_FULL_DISK.search(output))


def excerpt(output: str) -> str:
    """The first failed step's message, without its long command line; else the output's end."""
    messages = [printed for _, printed in _STEP.findall(output) if printed.strip()]
    if not messages:
        return "\n".join(_shortened(output)[-_EXCERPT_LINES:])
    # Warnings can come before a compiler's error. A linker names its symbols before its verdict.
    error = _SOURCE_ERROR.search(messages[0])
    return "\n".join(_shortened(messages[0][error.start() if error else 0 :])[:_EXCERPT_LINES])


def _shortened(text: str) -> list[str]:
    """Template arguments fill the middle of a line. Its ends say what and where."""
    lines = []
    for line in text.strip().splitlines():
        half = (_CONTEXT_WIDTH if _INSTANTIATION.match(line) else _LINE_WIDTH) // 2
        lines.append(line if len(line) <= 2 * half else f"{line[:half]} [...] {line[-half:]}")
    return lines
