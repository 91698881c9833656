"""Which variant a GPU gets, as a pure function that gives a reason for each one it rejects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .machine import Driver, Gpu
from .manifest import Variant
from .targets import DRIVER_FLOORS, CudaVersion


@dataclass(frozen=True)
class Choice:
    variant: Variant | None
    rejected: Mapping[str, str]  # The reason for every other variant, by its name.


def choose(variants: Sequence[Variant], gpu: Gpu, driver: Driver, forced: str = "") -> Choice:
    """Take the most specific target that runs, then the newest CUDA that the driver supports.

    `forced` names the only variant to consider. It too must be able to run.
    """
    obstacles = {variant.name: _obstacle(variant, gpu, driver) for variant in variants}
    best = max(
        (v for v in variants if not obstacles[v.name] and forced in ("", v.name)),
        key=lambda variant: (variant.target.specificity, variant.cuda),
        default=None,
    )
    passed_over = f"fits, but {forced} is forced"
    if best:
        del obstacles[best.name]
        passed_over = passed_over if forced else f"fits, but {best.name} fits better"
    return Choice(best, {name: why or passed_over for name, why in obstacles.items()})


def driver_for(cuda: CudaVersion) -> str:
    """The drivers that run code from that CUDA version, as words that follow "driver"."""
    floor = DRIVER_FLOORS.get(cuda.major)
    return f"{floor} or newer" if floor else f"support for CUDA {cuda.major}"


def driver_update(cuda: CudaVersion, gpus: Sequence[Gpu]) -> str:
    """How a machine with those GPUs comes to run code from that CUDA version."""
    if any(gpu.is_jetson for gpu in gpus):
        return f"Move to a JetPack with CUDA {cuda.major}, if this Jetson has one"
    return f"Update the driver to {driver_for(cuda)}"


def _obstacle(variant: Variant, gpu: Gpu, driver: Driver) -> str:
    if not variant.target.runs_on(gpu.sm):
        return f"holds code for {variant.target}, which does not run on sm{gpu.sm}"
    if not driver.runs(variant.cuda):
        return f"needs driver {driver_for(variant.cuda)}; found driver {driver}"
    return ""
