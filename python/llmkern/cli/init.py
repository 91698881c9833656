import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def init(
    name: Annotated[Path, Argument(metavar="NAME", help="The folder, which names the package.")],
    llmkern_url: Annotated[
        str | None,
        Option(metavar="URL", help="Where pip and CI get llmkern to build the project."),
    ] = None,
) -> None:
    """Start a kernel project of your own.

    Writes a kernel, its Python package, a test and a workflow. Never overwrites a file.

    \b
    Example:
      llmkern init my-kernels
    """
    from llmkern.project import scaffold

    for path in scaffold.create(name, llmkern_url):
        print(f"Wrote {path}")
    print(f"Next: cd {shlex.quote(str(name))} && pytest && llmkern build --cuda 12.9")
