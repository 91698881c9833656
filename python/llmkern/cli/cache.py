import json
from typing import Annotated

from typer import Option

from llmkern.cli.options import Json


def cache(
    prune: Annotated[bool, Option("--prune", help="Remove what has not been used lately.")] = False,
    days: Annotated[
        float, Option(min=0, help="What --prune spares. 0 empties the cache.", metavar="N")
    ] = 30,
    as_json: Json = False,
) -> None:
    """Show or prune toolchains, compiled objects and logs.

    Only what llmkern put in its cache is ever listed or removed.

    \b
    Example:
      llmkern cache --prune --days 7
    """
    from rich.filesize import decimal

    from llmkern.toolchain import cache

    entries = cache.prune(days) if prune else cache.entries()
    total = sum(entry.size for entry in entries)
    if as_json:
        listed = [
            {"area": e.area, "path": str(e.path), "bytes": e.size, "idle_days": int(e.idle_days)}
            for e in entries
        ]
        print(
            json.dumps({"folder": str(cache.root()), "bytes": total, "entries": listed}, indent=2)
        )
        return
    for entry in entries:
        name = entry.path.relative_to(cache.root())
        print(f"{decimal(entry.size):>10}  idle {int(entry.idle_days):>3} d  {name}")
    print(f"{decimal(total):>10}  {'removed from' if prune else 'in'} {cache.root()}")
