import json
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from llmkern.cli.options import Arch, Cuda, Json


def build(
    cuda: Cuda = None,
    arch: Arch = None,
    every_row: Annotated[bool, Option("--all", help="Build every CUDA version.")] = False,
    bundle: Annotated[bool, Option("--bundle", help="Put all versions in one wheel.")] = False,
    out: Annotated[Path, Option(metavar="DIR", help="Where wheels go.")] = Path("dist"),
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and stop.")] = False,
    install: Annotated[bool, Option("--install", help="Install the wheel too.")] = False,
    toolchain: Annotated[
        str, Option(metavar="locked|system", help="system: this machine's nvcc, offline.")
    ] = "locked",
    cutlass: Annotated[
        Path | None, Option(metavar="DIR", help="CUTLASS, for the system toolchain.")
    ] = None,
    jobs: Annotated[
        int | None,
        Option("--jobs", "-j", metavar="N", help="Compilers at once. [default: what fits]"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Build a wheel for each CUDA version.

    Builds the project in this folder, or else llmkern itself. Without --arch, every architecture
    of the CUDA version. With neither option, what this machine's GPUs need.

    \b
    Example:
      llmkern build --cuda 12.2 --arch sm80
    """
    from rich.filesize import decimal

    from llmkern.build import batch
    from llmkern.build import install as installing
    from llmkern.build.builder import Options
    from llmkern.build.builders import builder_for
    from llmkern.project.project import enclosing_root
    from llmkern.project.request import Request
    from llmkern.toolchain import display, resources

    builder = builder_for(
        enclosing_root() or resources.root(),
        Request.parse(cuda or (), arch or (), every_row=every_row),
        Options(toolchain, cutlass, jobs),
    )
    builds = batch.split(builder.builds, bundle=bundle, install=install)
    builder.announce()
    if dry_run:
        if as_json:
            print(json.dumps(builder.to_json(), indent=2))
        return

    outcomes = batch.build_each(builder, builds, out)
    wheels = [outcome.wheel for outcome in outcomes if outcome.wheel]
    if as_json:
        print(json.dumps([outcome.to_json() for outcome in outcomes], indent=2))
    elif wheels or len(outcomes) > 1:
        for outcome in outcomes:
            if outcome.wheel:
                size = decimal(outcome.wheel.stat().st_size)
                print(f"Built   {outcome.wheel}  ({size}, {outcome.seconds:.0f} s)")
            else:
                print(f"Failed  {outcome.label}")
    if status := max(outcome.error.exit_status if outcome.error else 0 for outcome in outcomes):
        raise Exit(status)
    if install:
        installing.install(wheels[0])
        display.say("Next: llmkern doctor")
    else:
        display.say(f"Next: {installing.command_for(wheels[-1])}")
