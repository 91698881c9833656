import json
from enum import Enum
from typing import Annotated

from typer import Option

from llmkern.cli.options import Arch, Cuda, Json


class Format(str, Enum):
    text = "text"
    json = "json"
    github = "github"
    markdown = "markdown"


def matrix(
    cuda: Cuda = None,
    arch: Arch = None,
    format: Annotated[
        Format,
        Option(case_sensitive=False, help="github is a workflow's matrix, with a job per wheel."),
    ] = Format.text,
    as_json: Json = False,
) -> None:
    """Show what would be built, and what is left out and why.

    \b
    Example:
      llmkern matrix --cuda 12.2 --arch sm80,sm90
    """
    from llmkern.project import listing, plan
    from llmkern.project.project import Project
    from llmkern.project.request import Request
    from llmkern.toolchain import display

    request = Request.parse(cuda or (), arch or ())
    if request.cudas:
        request = request.or_environment()
    matrix = Project.here().matrix
    planned = plan.plan(matrix, request)
    variants = plan.variants_in(planned)

    if as_json or format is Format.json:
        print(json.dumps([variant.to_json() for variant in variants], indent=2))
    elif format is Format.github:
        print(json.dumps(listing.github(planned)))
    elif format is Format.markdown:
        print(listing.markdown(variants))
    else:
        print(listing.text(variants, list(plan.substitutions(matrix, request))))
    for note in (*request.notes, *plan.rows_left_out(matrix, request)):
        display.say(note)
