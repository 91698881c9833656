"""The folder and the options that `Dockerfiles/Dockerfile` is built with.

The wheel is built here and not in the engine, so it is the one that `llmkern build` gives, from
the same caches. Nothing else of the project's folder reaches the engine.
"""

import shutil
from collections.abc import Iterator
from pathlib import Path

from llmkern.build.order import Order
from llmkern.build.wheel import build_wheel
from llmkern.project.project import Project, root_of_package
from llmkern.runtime.sources import MATRIX_FILE
from llmkern.ship.image import Image
from llmkern.ship.wheelfile import WheelFile


def lay_out(image: Image, folder: Path) -> list[str]:
    """Fill `folder`, and return the options of `docker build` that go with it."""
    for file in (root_of_package("llmkern") / "Dockerfiles").iterdir():
        if file.is_file():
            shutil.copyfile(file, folder / file.name)
    wheels = folder / "wheels"
    wheels.mkdir()
    labels = {"title": f"{image.project.package} {image.target}"}
    if image.target == "builder":
        _add_llmkern(wheels)
        _add_matrix(image, folder / "matrix")
        arguments = {"CUDA": str(image.cuda), "ARCH": ",".join(map(str, image.archs))}
        labels["description"] = f"Builds {image.project.package} with CUDA {image.cuda}, offline"
        labels["version"] = image.label
    else:
        wheel = _add_kernels(image.kernels, wheels)
        if image.project.package != "llmkern":
            _add_llmkern(wheels)
        (dependencies := folder / "dependencies").mkdir()
        image.sources.write(dependencies, wheel, "vllm" if image.target == "serve" else None)
        arguments = {"CUDA_MAJOR": str(image.cuda.major), "PACKAGE": image.project.package}
        labels |= {name: value for name, value in _described(wheel) if value}
    return [
        f"--target={image.target}",
        *(f"--build-arg={name}={value}" for name, value in arguments.items()),
        *(f"--label=org.opencontainers.image.{name}={value}" for name, value in labels.items()),
    ]


def _add_kernels(kernels: Order | WheelFile, wheels: Path) -> WheelFile:
    if isinstance(kernels, WheelFile):
        shutil.copyfile(kernels.path, wheels / kernels.path.name)
        return kernels
    return WheelFile.read(build_wheel(kernels, wheels))


def _add_llmkern(wheels: Path) -> None:
    """This very llmkern, without kernels. Given the file, pip asks no index for that name."""
    build_wheel(Order(Project.of_package("llmkern")), wheels)


def _add_matrix(image: Image, folder: Path) -> None:
    root = image.project.root
    # A project with no lock of its own uses llmkern's.
    for file in filter(Path.exists, (root / MATRIX_FILE, image.lock_file)):
        copy = folder / file.relative_to(root)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)


def _described(wheel: WheelFile) -> Iterator[tuple[str, str | None]]:
    urls = {name.lower(): url for name, url in wheel.metadata.get("project_urls", {}).items()}
    yield "version", str(wheel.version)
    yield "description", wheel.metadata.get("summary")
    yield "licenses", wheel.metadata.get("license_expression")
    yield "source", urls.get("source") or urls.get("repository")
    yield "documentation", urls.get("documentation")
