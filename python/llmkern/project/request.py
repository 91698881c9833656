"""Which CUDA versions and GPUs the user asked for, in any of the ways that people type them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from llmkern.project.matrix import known_target
from llmkern.runtime.errors import RequestError
from llmkern.runtime.machine import probe
from llmkern.runtime.manifest import numbers
from llmkern.runtime.targets import SMS, CudaVersion, Target
from llmkern.runtime.torch_builds import OLDEST_TORCH

ARCH_VARIABLE = "TORCH_CUDA_ARCH_LIST"
LATEST = "latest"
_GENERATIONS = {"ampere": "80 86", "ada": "89", "hopper": "90", "blackwell": "100 120"}
_OLD_GENERATIONS = "kepler", "maxwell", "pascal", "volta", "turing"
_SUFFIXES = r"\+ptx$|-real$|-virtual$"


@dataclass(frozen=True)
class Request:
    cudas: tuple[CudaVersion, ...] = ()
    targets: tuple[Target, ...] = ()  # Empty means every target of each row.
    every_row: bool = False  # Without this or `cudas`, a build takes what this machine needs.
    notes: tuple[str, ...] = ()  # What the user should know about how their words were read.
    torches: tuple[str, ...] = ()  # Each like 2.8 or 2.8.1, or LATEST.
    pythons: tuple[str, ...] = ()  # Each like 3.12.

    @classmethod
    def parse(
        cls,
        cuda: Iterable[str] = (),
        arch: Iterable[str] = (),
        *,
        every_row: bool = False,
        any_gpu: bool = False,
        torch: Iterable[str] = (),
        python: Iterable[str] = (),
    ) -> Request:
        """Read the values of `--cuda`, `--arch` and their like, each of which may be a list."""
        cudas = {CudaVersion.parse(word) for word in _words(cuda, "CUDA version")}
        if every_row and cudas:
            raise RequestError("--all and --cuda contradict each other.", fix="Give one of them.")
        targets: list[Target] = []
        notes = []
        for word in _words(arch, "GPU architecture"):
            name = re.sub(_SUFFIXES, "", word.lower())
            if word.lower().endswith(("+ptx", "-virtual")):
                notes.append(f"{word} gives machine code alone: the loader never compiles PTX.")
            names = _gpus_present() if name == "native" else _GENERATIONS.get(name, name).split()
            targets += map(Target.parse if any_gpu else known_target, names or [word])
        return cls(
            tuple(sorted(cudas)),
            tuple(dict.fromkeys(targets)),
            every_row,
            tuple(notes),
            tuple(dict.fromkeys(map(_torch, _words(torch, "torch version")))),
            tuple(dict.fromkeys(map(_python, _words(python, "Python version")))),
        )

    @classmethod
    def for_this_machine(cls, *, any_gpu: bool = False) -> Request:
        return cls.parse(arch=["native"], any_gpu=any_gpu)

    def or_environment(self, *, any_gpu: bool = False) -> Request:
        """Where no target was given, take those of `TORCH_CUDA_ARCH_LIST`."""
        listed = os.environ.get(ARCH_VARIABLE, "").strip()
        if self.targets or not listed:
            return self
        try:
            # Images set it for all that torch supports, which reaches back further than we do.
            words = _words([listed], "GPU architecture")
            old = [word for word in words if not any_gpu and _is_too_old(word)]
            kept = [word for word in words if word not in old] or words
            request = Request.parse(arch=kept, any_gpu=any_gpu)
        except RequestError as error:
            raise RequestError(
                f"{ARCH_VARIABLE} is {listed!r}. {error.message}",
                fix=f"{error.fix} Or unset the variable, or give the architectures as an option.",
            ) from None
        notes = f"The architectures come from {ARCH_VARIABLE}={listed}.", *request.notes
        if old:
            notes += (f"Left out {', '.join(old)}: the kernels need sm{min(SMS)} or newer.",)
        return replace(self, targets=request.targets, notes=notes)


def _is_too_old(word: str) -> bool:
    name = re.sub(_SUFFIXES, "", word.lower())
    if name in ("native", *_GENERATIONS):
        return False
    return name.startswith(_OLD_GENERATIONS) or Target.parse(name).sm < min(SMS)


def _torch(word: str) -> str:
    if word.lower() in (LATEST, "newest"):
        return LATEST
    if not (
        match := re.fullmatch(r"(?:torch)?-?=*v?(\d+\.\d+(\.\d\w*)*)(\.[*x])?(\+\w+)?", word, re.I)
    ):
        raise RequestError(f"{word!r} is not a torch version.", fix="Write it like 2.8, or latest.")
    if numbers(match[1]) < numbers(OLDEST_TORCH):
        raise RequestError(f"torch {match[1]} is too old.", fix=f"Give {OLDEST_TORCH} or newer.")
    return match[1]


def _python(word: str) -> str:
    if not (match := re.fullmatch(r"(?:python|cp|py)?-?3\.?(\d\d?)(\.\d+)?", word, re.I)):
        raise RequestError(f"{word!r} is not a Python version.", fix="Write it like 3.12.")
    return f"3.{match[1]}"


def _words(values: Iterable[str], what: str) -> list[str]:
    words = []
    for value in values:
        if not (found := re.findall(r"""[^\s,;"'\[\]]+""", value)):
            raise RequestError(f"The {what} is empty.", fix="Give one, or leave the option out.")
        words += found
    return words


def _gpus_present() -> list[str]:
    if gpus := probe().gpus:
        return [str(gpu.sm) for gpu in gpus]
    raise RequestError(
        "There is no GPU here to build for.",
        fix="Say which GPU the wheel is for, like `llmkern build --arch sm90` or "
        "`pip wheel . -C cuda=12.9 -C arch=sm90`.",
    )
