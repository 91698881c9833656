import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from llmkern.cli.options import Json


def provide(
    name: Annotated[str, Argument(metavar="PACKAGE", help="The one that there is: flash-attn.")],
    install: Annotated[bool, Option("--install", help="Install the wheel too.")] = False,
    replace: Annotated[
        bool, Option("--replace", help="Let --install remove a real flash-attn.")
    ] = False,
    fa3: Annotated[
        bool, Option(help="Include flash_attn_interface, unless another package has it.")
    ] = True,
    out: Annotated[Path, Option(metavar="DIR", help="Where the wheel goes.")] = Path("dist"),
    as_json: Json = False,
) -> None:
    """Make a wheel that stands in for flash-attn.

    The wheel has flash-attn's name and modules, and runs llmkern's kernels, so programs that
    import flash-attn need no edit. It is pure Python, and fits every torch.

    \b
    Example:
      llmkern provide flash-attn --install
    """
    from packaging.utils import canonicalize_name

    from llmkern.build import install as installing
    from llmkern.provide.environment import Occupants
    from llmkern.provide.flash_attn import DISTRIBUTION, FA3_MODULE
    from llmkern.provide.wheel import write_wheel
    from llmkern.runtime.errors import RequestError
    from llmkern.toolchain import display

    if canonicalize_name(name.strip()) not in (DISTRIBUTION, "flash-attention"):
        raise RequestError(
            f"llmkern has no stand-in for {name!r}.", fix=f"Run: llmkern provide {DISTRIBUTION}"
        )
    if replace and not install:
        raise RequestError("--replace only has a meaning with --install.", fix="Add --install.")

    python = installing.destination() if install else installing.users_python()
    there = Occupants.of(python) if python else Occupants()
    if python and install:
        there.require_room(python.parents[1], replace=replace)
    if fa3 and there.fa3:
        display.say(f"The wheel leaves out {FA3_MODULE}, which comes from {there.fa3}.")
    wheel = write_wheel(out, fa3=fa3 and not there.fa3)
    if not as_json:
        print(f"Built   {wheel}")
    if install:
        installing.install(wheel)
        display.say("Next: llmkern doctor")
    elif there.flash_attn:
        display.say(f"Installing it would replace {there.flash_attn}.", style="yellow")
    else:
        display.say(f"Next: {installing.command_for(wheel)}")
    if as_json:
        print(json.dumps({"wheel": str(wheel), "installed": install}, indent=2))
