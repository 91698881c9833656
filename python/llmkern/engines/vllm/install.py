"""The vLLM that is installed, judged without importing it."""

from collections.abc import Iterator
from importlib.metadata import Distribution, PackageNotFoundError, distribution
from pathlib import Path

from llmkern.audit.findings import Finding
from llmkern.audit.linkage import Linkage
from llmkern.engines.vllm import RELEASE, fits
from llmkern.runtime.errors import EngineError
from llmkern.runtime.machine import Machine
from llmkern.runtime.selection import driver_for
from llmkern.runtime.targets import CudaVersion

_CUDA_ON_PYPI = CudaVersion(13, 0)


def require() -> Distribution:
    """The installed vLLM, if the plugin fits it."""
    fix = f"pip install vllm=={RELEASE}"
    try:
        vllm = distribution("vllm")
    except PackageNotFoundError:
        raise EngineError(
            "vLLM is not installed.", fix=f"{fix}   (on Python 3.11 or newer)", code="vllm-missing"
        ) from None
    if not fits(vllm.version):
        raise EngineError(
            f"llmkern's plugin is for vLLM {RELEASE}, but {vllm.version} is installed.",
            fix=f"{fix}   (or use `vllm serve`, which runs without llmkern)",
            code="vllm-version",
        )
    return vllm


def findings(machine: Machine, *, elsewhere: bool) -> Iterator[Finding]:
    """For a machine `elsewhere` no vLLM is needed here, and PyPI's stands in for it."""
    try:
        vllm = require()
        name, cuda = f"vLLM {vllm.version}", _cuda(vllm)
    except EngineError as error:
        yield Finding.of(error, "note" if elsewhere else "error")
        name, cuda = f"PyPI's vLLM {RELEASE}", _CUDA_ON_PYPI

    driver = machine.driver
    if cuda is None:
        message = f"{name} has no library built with CUDA."
        yield Finding("vllm-without-cuda", "warning", message, f"pip install vllm=={RELEASE}")
    elif driver and not driver.init_error and not driver.runs(cuda):
        needed, major = driver_for(cuda), driver.cuda.major
        yield Finding(
            "vllm-needs-newer-driver",
            "error",
            f"{name} was built with CUDA {cuda.major}, which needs driver {needed}; "
            f"found driver {driver}.",
            f"Update the driver to {needed}, or install a CUDA {major} build of vLLM {RELEASE} "
            f"and of its torch (for an image: llmkern image --target serve --vllm WHEEL).",
        )


def _cuda(vllm: Distribution) -> CudaVersion | None:
    """The major version that vLLM's kernels link. Its version number doesn't always say."""
    for library in Path(str(vllm.locate_file("vllm"))).glob("_C*.so"):
        if major := Linkage.read(library).cuda_major:
            return CudaVersion(major, 0)
    return None
