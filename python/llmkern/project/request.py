"""Which CUDA versions and GPUs the user asked for, in any of the ways that people type them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from llmkern.project.matrix import known_target
from llmkern.runtime.errors import RequestError
from llmkern.runtime.machine import probe
from llmkern.runtime.targets import SMS, CudaVersion, Target

ARCH_VARIABLE = "TORCH_CUDA_ARCH_LIST"
_GENERATIONS = {"ampere": "80 86", "ada": "89", "hopper": "90", "blackwell": "100 120"}
_OLD_GENERATIONS = "kepler", "maxwell", "pascal", "volta", "turing"
_SUFFIXES = r"\+ptx$|-real$|-virtual$"


@dataclass(frozen=True)
class Request:
    cudas: tuple[CudaVersion, ...] = ()
    targets: tuple[Target, ...] = ()  # Empty means every target of each row.
    every_row: bool = False  # Without this or `cudas`, a build takes what this machine needs.
    notes: tuple[str, ...] = ()  # What the user should know about how their words were read.

    @classmethod
    def parse(
        cls,
        cuda: Iterable[str] = (),
        arch: Iterable[str] = (),
        *,
        every_row: bool = False,
        any_gpu: bool = False,
    ) -> Request:
        """Read the values of `--cuda` and `--arch`, each of which may be a list."""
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
        return cls(tuple(sorted(cudas)), tuple(dict.fromkeys(targets)), every_row, tuple(notes))

    def or_environment(self) -> Request:
        """Where no target was given, take those of `TORCH_CUDA_ARCH_LIST`."""
        listed = os.environ.get(ARCH_VARIABLE, "").strip()
        if self.targets or not listed:
            return self
        try:
            # Images set it for all that torch supports, which reaches back further than we do.
            words = _words([listed], "GPU architecture")
            old = [word for word in words if _is_too_old(word)]
            request = Request.parse(arch=[word for word in words if word not in old] or words)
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
        fix="Say what to build, like `llmkern build --cuda 12.9 --arch sm90` or "
        "`pip wheel . -C cuda=12.9 -C arch=sm90`. `llmkern matrix` lists the choices.",
    )
