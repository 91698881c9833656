"""What a build shows, on stderr, whether `llmkern build` or pip started it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from llmkern.runtime.errors import LlmkernError

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

Advance = Callable[[int, int], None]


def say(text: str, style: str | None = None) -> None:
    console.print(text, style=style)


def report(error: LlmkernError) -> None:
    console.print("Error: ", style="bold red", end="")
    say(str(error))


@contextmanager
def exiting_on_error() -> Iterator[None]:
    """End the process with a message, and no traceback, on a failure that is not a bug of ours."""
    try:
        yield
    except LlmkernError as error:
        report(error)
        raise SystemExit(error.exit_status) from None
    except OSError as error:  # A full disk, or a folder that cannot be written.
        report(LlmkernError(str(error)))
        raise SystemExit(1) from None


@contextmanager
def progress(title: str, unit: str) -> Iterator[Advance]:
    """A bar on a terminal; elsewhere a line for each tenth. Yields `advance(done, total)`."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn(unit),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=None)
        tenths_shown = -1

        def advance(done: int, total: int) -> None:
            nonlocal tenths_shown
            bar.update(task, completed=done, total=total)
            if bar.disable and total and (tenths := 10 * done // total) > tenths_shown:
                tenths_shown = tenths
                say(f"{title}: {done}/{total} {unit}")

        yield advance
