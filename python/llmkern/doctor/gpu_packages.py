"""Whether the kernels of an installed package can run on a machine's GPUs and driver."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from llmkern.audit.coverage import Coverage
from llmkern.audit.drivers import driver_for_ptx
from llmkern.audit.findings import Finding
from llmkern.audit.library import LibraryReport, has_machine_code, inspect_library
from llmkern.audit.linkage import Linkage
from llmkern.audit.necessity import family
from llmkern.doctor import fixes
from llmkern.doctor.distributions import Distribution
from llmkern.runtime.machine import Driver, Gpu, Machine
from llmkern.runtime.selection import driver_for, driver_update
from llmkern.runtime.targets import CudaVersion

# NVIDIA's own libraries, which many wheels bundle. They say nothing of the package's kernels.
_BUNDLED = re.compile(
    r"lib(?:cu(?:blas|dnn|fft|pti|rand|solver|sparse)|n[pv]|nccl|checkpoint|pcsampl)"
)


def gpu_findings(
    package: Distribution, libraries: Sequence[Linkage], machine: Machine
) -> Iterator[Finding]:
    driver = machine.driver
    if not driver or driver.init_error:
        return
    majors = [library.cuda_major for library in libraries if library.cuda_major]
    majors = majors or list(map(int, re.findall(r"-cu(?:da)?(\d\d)", package.name)))
    if majors and not driver.runs(cuda := CudaVersion(min(majors), 0)):
        # The finding about torch covers what goes with that torch.
        if not (machine.torch and machine.torch.cuda and machine.torch.cuda.major == cuda.major):
            yield Finding(
                "package-needs-newer-driver",
                "warning",
                f"{package} was built with CUDA {cuda.major}, which needs driver "
                f"{driver_for(cuda)}; found driver {driver}.",
                f"{fixes.another_build(package, f'CUDA {driver.cuda.major}')} "
                f"Or: {driver_update(cuda, machine.gpus)}.",
            )
        return
    files = [
        one.path for one in libraries if one.has_gpu_code and not _BUNDLED.match(one.path.name)
    ]
    for gpu in dict.fromkeys(machine.gpus):
        if not any(has_machine_code(file, gpu.sm) for file in files):
            reports = [report for report in map(inspect_library, files) if report.kernels]
            yield from _without_machine_code(package, reports, gpu, driver)


def _without_machine_code(
    package: Distribution, reports: Sequence[LibraryReport], gpu: Gpu, driver: Driver
) -> Iterator[Finding]:
    needs = {r.linkage.path: Coverage.of(r.units, gpu.sm).ptx_cuda for r in reports}
    served = {family(path) for path, cuda in needs.items() if cuda and cuda <= driver.cuda}
    lacking = [r for r in reports if family(r.linkage.path) not in served]
    lacking = [r for r in lacking if not (served and r.is_for_some_chips)]
    if not lacking:
        return
    report = max(lacking, key=lambda report: report.gpu_code_size)
    file, where = report.linkage.path, f"{gpu.name} (sm{gpu.sm})"
    used = replace(report, units=tuple(unit for unit in report.units if unit.kernels))
    message = (
        f"has no code for {where}: {file.name} has {', '.join(map(str, used.sass or used.ptx))}"
    )
    first = []
    if cuda := needs[file]:
        message = (
            f"has only PTX for {where} in {file.name}, which takes {driver_for_ptx(cuda)} to "
            f"compile; found driver {driver}"
        )
        first = [] if gpu.is_jetson else [f"update to {driver_for_ptx(cuda)}"]
    fix = fixes.another_build(package, f"sm{gpu.sm}", *first)
    yield Finding("package-lacks-gpu", "warning", f"{package} {message}.", fix)
