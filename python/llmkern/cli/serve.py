from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from llmkern.cli.options import Arch, Cuda, Json
from llmkern.runtime.errors import RequestError

if TYPE_CHECKING:
    from llmkern.engines.vllm.preflight import Preflight

# What we don't know is vLLM's. With -h as ours, the parser would find it inside -cc.cudagraph_mode.
SETTINGS = {
    "allow_extra_args": True,
    "ignore_unknown_options": True,
    "help_option_names": ["--help"],
}


def serve(
    context: Context,
    model: Annotated[str, Argument(help="A model's name on the Hugging Face Hub, or its folder.")],
    check: Annotated[bool, Option("--check", help="Stop after the checks.")] = False,
    machine: Annotated[
        Path | None, Option(metavar="FILE", help="Check a machine saved by doctor instead.")
    ] = None,
    wheel: Annotated[
        Path | None, Option(metavar="FILE", help="Check against a wheel instead of the install.")
    ] = None,
    cuda: Cuda = None,
    arch: Arch = None,
    skip_checks: Annotated[bool, Option("--skip-checks", help="Start vLLM at once.")] = False,
    as_json: Json = False,
) -> None:
    """Serve a model over OpenAI's API, with vLLM on llmkern's kernels.

    First checks the machine, vLLM and the model's config, without fetching weights. Any option
    that is not listed here goes to `vllm serve`. Listens on 127.0.0.1:8000 unless --host or
    LLMKERN_HOST says otherwise. With --check, --cuda and --arch describe a planned build.

    \b
    Example:
      llmkern serve Qwen/Qwen2.5-7B-Instruct --quantization fp8 --tensor-parallel-size 2
      llmkern serve ./gemma-3-12b-int8 --check --machine gpu-box.json --cuda 12.9
    """
    if model == "-h":
        print(context.get_help())
        return
    if model.startswith("-"):
        raise RequestError("The model comes first.", fix="llmkern serve MODEL [OPTIONS]")
    if check and skip_checks:
        raise RequestError("--check contradicts --skip-checks.", fix="Leave out one of them.")
    if not check and (machine or wheel or cuda or arch or as_json):
        raise RequestError(
            "--machine, --wheel, --cuda, --arch and --json are for checking, not for serving.",
            fix="Add --check.",
        )

    from llmkern.doctor.diagnose import diagnose
    from llmkern.engines.vllm import install, launch, options, preflight
    from llmkern.engines.vllm.model import load
    from llmkern.project.request import Request

    asked = options.read(context.args)
    command = launch.command(model, asked)
    if not skip_checks:
        needs = load(model, asked)
        diagnosis = diagnose(
            saved=machine,
            wheel=wheel,
            request=Request.parse(cuda or (), arch or ()) if cuda or arch else None,
            package="llmkern",
        )
        about_vllm = list(install.findings(diagnosis.machine, elsewhere=machine is not None))
        result = preflight.judge(diagnosis, needs, asked.block_size, about_vllm)
        if as_json:
            print(json.dumps(result.to_json(), indent=2))
        else:
            _show(result)
        if not result.diagnosis.ok:
            raise Exit(1)
    if not check:
        launch.start(command, asked)


def _show(result: Preflight) -> None:
    from llmkern.cli import reports

    model = result.model
    traits = [model.dtype, *(f"head size {size}" for size in model.head_sizes)]
    traits += [f"window {model.window}"] * bool(model.window)
    traits += [f"{model.cache_dtype} cache"] * (model.cache_dtype != "auto")
    reports.line(f"{model.name}: {', '.join(traits)}", "bold")

    runners = {"llmkern": "llmkern", "vllm": "vLLM's own", "none": "cannot run"}
    for device, (report, layers) in enumerate(
        zip(result.diagnosis.gpus, result.layers, strict=True)
    ):
        variant = report.variant.name if report.variant else "no variant"
        reports.line(f"\ncuda:{device}  {report.gpu.name}, sm{report.gpu.sm}: {variant}", "bold")
        for layer, runner in layers.items():
            reports.line(f"  {layer:{max(map(len, layers))}}  {runners[runner]}")
    reports.show_findings(result.diagnosis.findings)
