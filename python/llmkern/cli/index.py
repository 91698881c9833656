import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from llmkern.cli.options import Json


def index(
    folder: Annotated[Path, Argument(metavar="DIR", help="The index, new or existing.")],
    wheels: Annotated[
        list[Path] | None,
        Argument(
            metavar="[WHEEL]...",
            help="Wheels, or folders of them. [default: those loose in DIR, else those in dist]",
        ),
    ] = None,
    hosted_at: Annotated[
        str | None,
        Option(metavar="URL", help="Link to the new wheels at this address, and copy none."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Add wheels to a static package index for pip and uv.

    Each CUDA version gets a folder, which is the address to install from. Wheels that the index
    already lists stay as they are.

    \b
    Example:
      llmkern index site dist/*.whl
    """
    from dataclasses import asdict

    from llmkern.ship.index import install_command, update, wheels_to_add
    from llmkern.toolchain import display

    entries = update(folder, wheels_to_add(folder, wheels or ()), hosted_at)
    if as_json:
        print(json.dumps([asdict(entry) for entry in entries], indent=2))
        return
    width = max(len(entry.folder) for entry in entries)
    for entry in entries:
        print(f"{entry.folder:<{width}}  {entry.file}")
    if command := install_command(folder, entries):
        display.say(f"Next: {command}")
