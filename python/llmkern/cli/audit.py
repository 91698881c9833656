import json
from typing import Annotated

from typer import Argument, Exit

from llmkern.cli.options import Arch, Json


def audit(
    path: Annotated[
        str, Argument(help="A wheel, a library, a folder, or an installed package's name.")
    ],
    arch: Arch = None,
    as_json: Json = False,
) -> None:
    """Show the GPU code in anyone's package, and its faults.

    Nothing in it is run, and no CUDA toolkit is needed. With --arch, a library that cannot run on
    that GPU is an error.

    \b
    Example:
      llmkern audit vllm --arch sm120
    """
    from llmkern.audit import report
    from llmkern.cli import reports
    from llmkern.project.request import Request

    targets = Request.parse(arch=arch or (), any_gpu=True).targets
    result = report.audit(path, [target.sm for target in targets])
    if as_json:
        print(json.dumps(result.to_json(), indent=2))
    else:
        reports.show_audit(result)
    if not result.ok:
        raise Exit(1)
