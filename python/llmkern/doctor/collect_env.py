"""A machine from the report of `python -m torch.utils.collect_env`, or of a tool made after it.

People paste it among other text, quote it, and lose its line ends. So a value is found by the
label before it, wherever that stands.
"""

import html
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from llmkern.audit.drivers import cuda_of_driver
from llmkern.audit.findings import printable
from llmkern.doctor.gpu_names import capability_of
from llmkern.runtime.errors import RequestError
from llmkern.runtime.machine import Driver, Gpu, Machine, Torch
from llmkern.runtime.targets import CudaVersion, Target

_MAX_GPUS = 256
_MAX_REPORTS = 16
_GAP = r"[\s>]{1,9}"  # Between two words, perhaps across the end of a quoted line.
_ABSENT = r"N/A|None|No CUDA|Could not collect"
_NUMBER = r"\d{1,4}\.\d{1,4}"
_DRIVER = r"\d{3}(?:\.\d{1,4}){0,2}"
_MARKUP = re.compile(r"\x1b\[[\d;]{0,20}m|</?\w{1,9} ?/?>|[*`]|\\(?=[_\[\]+.=-])")


def _label(words: str) -> str:
    return rf"\b{words.replace(' ', _GAP)}[ \t]{{0,40}}[:|][\s>]{{0,40}}"


_START = re.compile(rf"{_label('PyTorch version')}\S{{1,80}}[^:]{{0,80}}Is{_GAP}debug", re.I)
_SIGN = re.compile(_label("(?:CUDA used to build PyTorch|GPU models and configuration)"), re.I)
_GPU_LIST = re.compile(rf"{_label('GPU models and configuration')}(.{{0,40000}})", re.I | re.S)
_AFTER_GPUS = re.compile(rf"Nvidia{_GAP}driver|cuDNN{_GAP}version", re.I)
_GPU = re.compile(r"GPU ?\d[\d, -]{0,20}: ?(.{1,100}?) ?(?=\n|\(UUID|GPU ?\d{1,3}:|MIG \d|\||$)")
_PACKAGE = re.compile(r"\[pip3?\] ([\w.-]{1,80})==([\w.+]{1,80})")


@dataclass(frozen=True)
class Answers:
    """What the user says of things that a report leaves open."""

    gpu: str | None = None  # A compute capability, or a name that we know.
    driver: str | None = None  # Its version, or the CUDA version that it supports.


@dataclass(frozen=True)
class Report:
    machine: Machine
    torch_sees_gpu: bool | None
    packages: Mapping[str, str]  # The version of each that it lists.


def is_in(text: str) -> bool:
    text = _plain(text)
    return bool(_SIGN.search(text) or _START.search(text))


def read(text: str, answers: Answers) -> Report:
    text = _plain(text)
    starts = [match.start() for match in _START.finditer(text)][:_MAX_REPORTS] or [0]
    ends = [*starts[1:], len(text)]
    reports = [
        _Reader(text[:start], text[start:end], answers).report()
        for start, end in zip(starts, ends, strict=True)
    ]
    for start, report in zip(starts, reports, strict=True):
        if report.machine != reports[0].machine:
            first, other = (text.count("\n", 0, at) + 1 for at in (starts[0], start))
            raise RequestError(
                f"The text has two reports that differ, on lines {first} and {other}.",
                fix="Keep the one that is to be judged.",
            )
    return reports[0]


def _plain(text: str) -> str:
    lines = html.unescape(text).splitlines()
    return _MARKUP.sub("", "\n".join(" ".join(line.split()) for line in lines))


class _Reader:
    def __init__(self, before: str, text: str, answers: Answers) -> None:
        self._before, self._text, self._answers = before, text, answers
        self._questions: list[tuple[str, str]] = []  # What is open, and how to settle it.

    def report(self) -> Report:
        if self._number("ROCM used to build PyTorch"):
            raise RequestError("The report is of a torch for AMD's GPUs, and not for CUDA.")
        system = self._system()
        available = self._value("Is CUDA available", "True|False|Yes|No")
        sees_gpu = available.lower() in ("true", "yes") if available else None
        is_jetson = "tegra" in system
        names, torch = self._gpu_names(), self._torch()
        has_driver = bool(names or sees_gpu or is_jetson or self._driver_version())
        if not has_driver and not self._value("GPU models and configuration", _ABSENT):
            has_driver = True  # Perhaps: the report was cut short, and so both are asked for.
        gpus = tuple(self._gpus(names)) if has_driver or self._answers.gpu else ()
        driver = (
            self._driver(is_jetson or any(g.is_jetson for g in gpus))
            if has_driver or gpus
            else None
        )
        if self._questions:
            what, how = zip(*dict.fromkeys(self._questions), strict=True)
            message = f"The report leaves open {'; and '.join(what)}."
            raise RequestError(message, fix=" ".join(dict.fromkeys(how)), code="report-incomplete")
        if driver and sees_gpu and torch and torch.cuda and not driver.runs(torch.cuda):
            driver = replace(driver, cuda=torch.cuda)  # It works, so a compat library is in use.
        if driver and sees_gpu is False:
            # torch warns of cuInit's error as it collects the report.
            failed = re.search(r"Error (34|80[234]):", self._before + self._text)
            driver = replace(driver, init_error=int(failed[1]) if failed else 0)
        visible = self._variable("CUDA_VISIBLE_DEVICES")
        machine = Machine(
            driver,
            _visible(gpus, visible),
            platform=_platform(system),
            glibc=self._glibc(),
            container=self._variable("NVIDIA_VISIBLE_DEVICES") is not None,
            wsl="microsoft-standard" in system,
            visible_devices=visible,
            torch=torch,
            driver_error="" if driver else "by the report, nvidia-smi gave no answer",
        )
        return Report(machine, sees_gpu, dict(_PACKAGE.findall(self._text)))

    def _value(self, label: str, pattern: str) -> str | None:
        match = re.search(rf"{_label(label)}({pattern})", self._text, re.I)
        return match[1] if match else None

    def _number(self, label: str, pattern: str = _NUMBER) -> str | None:
        """Only the first line with that label counts: prose below may use it for another value."""
        value = self._value(label, rf"{pattern}|{_ABSENT}")
        return value if value and value[0].isdigit() else None

    def _variable(self, name: str) -> str | None:
        """A line of its own. A command that sets the variable is not the report's."""
        listing = re.split(r"Describe the bug", self._text)[0]
        match = re.search(rf"^[> ]{{0,9}}{name}=([\w,/-]{{0,999}}) ?$", listing, re.M)
        return match[1] if match else None

    def _system(self) -> str:
        """Such as linux-5.15.0-x86_64. Early reports only name the operating system."""
        named = self._value("Python platform", r"\S{1,200}") or self._value("OS", r".{1,60}")
        return (named or "").lower()

    def _glibc(self) -> str | None:
        pattern = rf"{_label('Libc version')}glibc-({_NUMBER})"
        own = re.split(_label("Python version"), self._text)[0]
        # One layout has it after torch's version, and another before.
        found = re.findall(pattern, own, re.I) or re.findall(pattern, self._before, re.I)[-1:]
        return found[0] if found else None

    def _torch(self) -> Torch | None:
        labels = "PyTorch version", "CUDA used to build PyTorch"
        version, cuda = (
            self._number(labels[0], rf"{_NUMBER}[\w.+]{{0,60}}"),
            self._number(labels[1]),
        )
        for label, value in zip(labels, (version, cuda), strict=True):
            if not (value or self._value(label, _ABSENT)):
                self._questions.append((f'its line "{label}"', "Ask for the whole report."))
        return Torch(version, CudaVersion.parse(cuda) if cuda else None) if version else None

    def _gpu_names(self) -> list[str]:
        match = _GPU_LIST.search(self._text)
        listing = _AFTER_GPUS.split(match[1])[0].strip("|> \n") if match else ""
        if not listing or re.match(_ABSENT, listing, re.I):
            return []
        # A list that was shortened by hand may read "8 x A100".
        names = _GPU.findall(listing) or [listing.partition("\n")[0][:100]]
        return [printable(name.strip()) for name in names[:_MAX_GPUS]]

    def _gpus(self, names: list[str]) -> Iterator[Gpu]:
        said = self._answers.gpu
        for name in names or [""]:
            if sm := capability_of(name):
                yield Gpu(name, sm)
            elif said:
                yield Gpu(name or printable(said), capability_of(said) or Target.parse(said).sm)
            else:
                self._questions.append(
                    (
                        f'the compute capability of "{name}"' if name else "which GPU it has",
                        "Ask for `nvidia-smi --query-gpu=name,compute_cap --format=csv`, and pass "
                        "the answer like `--gpu 8.9`.",
                    )
                )

    def _driver_version(self) -> str | None:
        in_table = re.search(
            rf"NVIDIA-SMI \S+ Driver Version: ({_DRIVER})", self._before + self._text
        )
        return self._number("Nvidia driver version", _DRIVER) or (in_table and in_table[1])

    def _driver(self, is_jetson: bool) -> Driver | None:
        version, said = self._driver_version(), (self._answers.driver or "").strip()
        if said and not re.fullmatch(_DRIVER, said):
            return Driver(CudaVersion.parse(said), version=version)
        version = said or version
        if is_jetson:  # Its driver is numbered apart, and comes with the toolkit.
            if toolkit := self._number("CUDA runtime version"):
                return Driver(CudaVersion.parse(toolkit), version=version)
            how = "Ask for `/usr/local/cuda/bin/nvcc --version`, and pass it like `--driver 12.6`."
            self._questions.append(("the CUDA version of its JetPack", how))
        elif version:
            return Driver(cuda_of_driver(int(version[:3])) or CudaVersion(9, 0), version=version)
        else:
            how = "Ask for the first lines of `nvidia-smi`, and pass it like `--driver 570.86`."
            self._questions.append(("the driver's version", how))
        return None


def _platform(system: str) -> str:
    processor = re.search(r"aarch64|arm64|ppc64le", system)
    if "windows" in system:
        return "win32-amd64"
    name = "darwin" if re.search(r"mac ?os|darwin", system) else "linux"
    return f"{name}-{processor[0] if processor else 'x86_64'}"


def _visible(gpus: tuple[Gpu, ...], devices: str | None) -> tuple[Gpu, ...]:
    """The report lists all GPUs. With several models, CUDA may number them otherwise than it."""
    if devices is None or re.match(r"GPU-|MIG-", devices):
        return gpus
    count = len(re.findall(r"\d+", devices)) if devices[:1].isdigit() else 0
    return gpus[:count] if len(set(gpus)) == 1 or not count else gpus
