"""The build that a machine needs."""

from collections.abc import Sequence
from dataclasses import dataclass

from .machine import Driver, Gpu
from .manifest import Variant
from .selection import choose
from .targets import CudaVersion


@dataclass(frozen=True)
class Build:
    """One wheel: some variants of one CUDA version."""

    cuda: CudaVersion
    variants: tuple[Variant, ...]

    @property
    def archs(self) -> list[str]:
        return [f"sm{sm}" for sm in sorted({variant.target.sm for variant in self.variants})]

    @property
    def options(self) -> str:
        return f"--cuda {self.cuda} --arch {','.join(self.archs)}"


def best_build(
    buildable: Sequence[Variant],
    gpus: Sequence[Gpu],
    driver: Driver,
    needed: tuple[Gpu, str | None] | None = None,
) -> Build | None:
    """The build that serves most of `gpus`, with the most kernels, from the newest CUDA.

    Installing it replaces what is there, so it covers every GPU and not just the one that failed.
    `needed` is a GPU that it must serve, and a kernel that it must have there.
    """
    builds = []
    for cuda in {variant.cuda for variant in buildable}:
        row = [variant for variant in buildable if variant.cuda == cuda]
        chosen = {gpu: variant for gpu in gpus if (variant := choose(row, gpu, driver).variant)}
        if needed:
            gpu, kernel = needed
            if gpu not in chosen or (kernel and kernel not in chosen[gpu].kernels):
                continue
        if chosen:
            builds.append(Build(cuda, tuple(chosen.values())))

    def merit(build: Build) -> tuple[int, int, CudaVersion]:
        return len(build.variants), sum(len(v.kernels) for v in build.variants), build.cuda

    # A Jetson builds with the nvcc of its JetPack, which has the driver's version.
    known = [b for b in builds if b.cuda <= driver.cuda and b.cuda.major == driver.cuda.major]
    if known and all(gpu.is_jetson for gpu in gpus):
        return Build(driver.cuda, max(known, key=merit).variants)
    return max(builds, key=merit, default=None)


def build_command(package: str, options: str, platform: str = "linux-x86_64") -> str:
    """The command that builds and installs `package`, for a message."""
    words = ["llmkern build", options, "--install"]
    if platform != "linux-x86_64":
        words.append("--toolchain system")  # The toolchains that llmkern fetches are for x86-64.
    command = " ".join(filter(None, words))
    # Outside any project, the command builds the package that the toolkit came in.
    came_with_toolkit = __package__ == f"{package}.runtime"
    return command if came_with_toolkit else f"{command}   (in the source folder of {package})"
