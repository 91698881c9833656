"""What a pasted report shows beyond the machine: its packages, and whether torch saw a GPU."""

import re
from collections.abc import Iterator

from packaging.utils import canonicalize_name

from llmkern.audit.findings import Finding
from llmkern.doctor.collect_env import Report
from llmkern.doctor.torch_findings import torch_findings
from llmkern.runtime.machine import Machine, Torch
from llmkern.runtime.manifest import numbers

_ASK = "Ask for the output of `llmkern doctor` on that machine, which names the cause."
_VISION_AHEAD = 15  # torchvision 0.23 goes with torch 2.8.


def report_findings(report: Report) -> Iterator[Finding]:
    machine, torch = report.machine, report.machine.torch
    packages = {str(canonicalize_name(name)): version for name, version in report.packages.items()}
    if torch is None and "torch" in packages:
        message = f"torch {packages['torch']} is installed, but the report could not import it."
        yield Finding("broken-package", "error", message, _ASK)
    elif report.torch_sees_gpu is False and _looks_sound(machine):
        message = "By the report torch sees no GPU, although it fits the driver and the GPU."
        yield Finding("driver-failed", "error", message, _ASK)
    if len(nccls := sorted(name for name in packages if name.startswith("nvidia-nccl-cu"))) > 1:
        own = f"nvidia-nccl-cu{torch.cuda.major}" if torch and torch.cuda else ""
        kept = own if own in nccls else nccls[-1]
        yield Finding(
            "library-conflict",
            "warning",
            f"{' and '.join(nccls)} each install libnccl.so.2, and the last to do so has won.",
            f"Keep one of them: `pip uninstall {' '.join(n for n in nccls if n != kept)}`, and "
            f"then `pip install --force-reinstall --no-deps {kept}=={packages[kept]}`.",
        )
    if torch:
        for name, version in packages.items():
            if name != "torch" and (other := _built_for(name, version, torch)):
                message = f"{name} {version} was built for {other}, and torch is {torch.version}."
                fix = f"Install the build of {name} for this torch, from the same index as torch."
                yield Finding("broken-package", "warning", message, fix)


def _looks_sound(machine: Machine) -> bool:
    has_gpu = machine.driver and machine.gpus and not machine.driver.init_error
    return bool(has_gpu) and not any(torch_findings("torch", machine))


def _built_for(name: str, version: str, torch: Torch) -> str | None:
    """What a version says of its build, if that is not this torch."""
    label, ours = version.partition("+")[2], numbers(torch.version)
    if (named := re.search(r"torch2\.?(\d\d?)(?!\d)", label)) and (2, int(named[1])) != ours:
        return f"torch 2.{named[1]}"
    is_release = re.fullmatch(r"0\.\d\d\.\d(?:\+cu\d+|\+cpu)?", version)
    if name == "torchvision" and is_release and ours[0] == 2 and "a0" not in torch.version:
        minor = numbers(version)[1] - _VISION_AHEAD
        if minor != ours[1]:
            return f"torch 2.{minor}" if minor >= 0 else "torch 1"
    cuda = re.search(r"cu(\d\d)", label)
    is_bound = name.startswith("torch") or named
    if is_bound and cuda and torch.cuda and int(cuda[1]) != torch.cuda.major:
        return f"CUDA {cuda[1]}"
    return None
