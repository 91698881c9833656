"""What the serve image asks of `llmkern image`: vLLM, in the release that llmkern pins."""

from dataclasses import replace

from llmkern.project.project import Project
from llmkern.runtime.errors import RequestError
from llmkern.ship.image import Image
from llmkern.ship.image_sources import Sources


def with_vllm(sources: Sources, project: Project, stage: str, vllm: str | None) -> Sources:
    if stage != "serve":
        if vllm:
            raise RequestError("Only the serve image holds vLLM.", fix="Add `--target serve`.")
        return sources
    if project.package != "llmkern":
        raise RequestError(
            f"The serve image runs llmkern's kernels, and this project is {project.package}.",
            fix="Choose `--target runtime`, or run the command outside the project.",
        )
    return replace(sources, extra="vllm", others={"vllm": vllm} if vllm else {})


def driver_note(image: Image) -> str | None:
    if image.stage == "serve" and image.cuda.major < 13 and not image.sources.others:
        return (
            "PyPI's vLLM is built with CUDA 13, so this image will need a CUDA 13 driver. "
            "For a CUDA 12 driver, give a CUDA 12 build with --vllm and --torch-index."
        )
    return None
