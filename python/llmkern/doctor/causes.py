"""From what a library lacks to the reason why it is lacking, and to a fix that changes that."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llmkern.audit.findings import some
from llmkern.audit.linkage import CUDA_LIBRARY, TORCH_LIBRARY, TORCH_SYMBOL, Linkage, readable
from llmkern.audit.linker import Linker, Resolution, Unmet
from llmkern.doctor import fixes
from llmkern.doctor.distributions import Distribution, Distributions
from llmkern.runtime.machine import Machine
from llmkern.runtime.targets import CudaVersion
from llmkern.runtime.torch_builds import install_advice

_NEW_CXX_ABI = "cxx11"  # In the mangled name of anything that takes or gives a std::string.


@dataclass(frozen=True)
class Cause:
    message: str  # Words that follow the package's name.
    fix: Callable[[], str]  # Called only for a cause that is reported, since it may ask an index.
    code: str = "broken-package"
    # Whether it is a fault even in a package that still imports. Most lose their kernels to it.
    is_grave: bool = True


@dataclass(frozen=True)
class Causes:
    """Why the libraries of one package do not load."""

    package: Distribution
    installed: Distributions
    machine: Machine

    def of(self, library: Path, linker: Linker, torch: Path | None) -> Cause | None:
        """`torch` is the folder of the torch that the process has imported by then, if any."""

        def then(linker: Linker) -> Linker:
            return linker.after_torch(torch) if torch else linker

        resolution = then(linker).resolve(library)
        if not (unmet := [u for u in resolution.unmet if not u.is_the_drivers]):
            return None
        for folder in linker.library_path:
            if shadows := [
                r for r in resolution.libraries.values() if r.path.parent == Path(folder)
            ]:
                others = [other for other in linker.library_path if other != folder]
                without = then(replace(linker, library_path=others, fallback=self.installed.files))
                if cause := _shadowing(unmet[0], folder, shadows, without.resolve(library)):
                    return cause
        if of_torch := [u for u in unmet if _is_torchs(u) and self.package.name != "torch"]:
            return self._other_torch(of_torch, resolution)
        if unmet[0].kind == "library":
            return self._missing(unmet[0], linker)
        return self._outdated(unmet[0], resolution)

    def by_versions(self, libraries: Sequence[Linkage]) -> Cause | None:
        """What is amiss although everything links. Many packages check these as they import."""
        torch, cuda = self.installed.by_name.get("torch"), self._cuda
        majors = {library.cuda_major for library in libraries if library.needs_torch} - {None}
        if torch and (wanted := self.package.unmet_by(torch)):
            message = f"was built for another torch: it asks for {wanted}, and this is {torch}"
            return Cause(message, self._for_this_torch, is_grave=False)
        if cuda and majors and cuda.major not in majors:
            message = f"was built for CUDA {majors.pop()}, and this torch for CUDA {cuda}"
            return Cause(
                message,
                lambda: fixes.another_build(self.package, f"CUDA {cuda.major}"),
                is_grave=False,
            )
        return None

    def damage(self, library: Path, problem: str) -> Cause:
        owner = self._rightful(self.installed.owners_of(library) or [self.package])
        message = f"lacks {library}, which {owner} installed: it {problem}"
        fix = f"Put it back: {fixes.restore(owner)}."
        return Cause(message, lambda: fix, is_grave=owner is self.package)

    def conflict(self, library: Path, owners: Sequence[Distribution], effect: str) -> Cause:
        rightful = self._rightful(owners)
        others = [owner for owner in owners if owner is not rightful]
        sized = [owner for owner in owners if owner.libraries[library] == library.stat().st_size]
        there = (
            f"that of {sized[0].name}" if len(sized) == 1 else "that of the last to be installed"
        )
        return Cause(
            f"{effect}. {' and '.join(map(str, owners))} each install {library}, and the file "
            f"there is {there}",
            lambda: (
                f"Keep one of them: {fixes.uninstall(*others)}, which takes the file with it, "
                f"and then {fixes.restore(rightful)}."
            ),
            "library-conflict",
        )

    @property
    def _cuda(self) -> CudaVersion | None:
        return self.machine.torch.cuda if self.machine.torch else None

    def _rightful(self, owners: Sequence[Distribution]) -> Distribution:
        """The one that is asked for, or else the one for the newest CUDA."""
        return max(owners, key=lambda o: (bool(self.package.requirement_on(o.name)), o.name))

    def _other_torch(self, unmet: Sequence[Unmet], resolution: Resolution) -> Cause:
        torch, user = self.machine.torch, unmet[0].user
        this = f"torch {torch.version}" if torch else "this torch"
        if (
            torch
            and not torch.cuda
            and any("_cuda" in u.name for u in unmet if u.kind == "library")
        ):
            return Cause(
                f"was built for a torch with CUDA, and {this} has none: "
                f"{user.path.name} needs {unmet[0].name}",
                lambda: (
                    f"{install_advice(self.machine)} Or install a CPU build of {self.package.name}."
                ),
            )
        names = list(dict.fromkeys(readable(u.name) for u in unmet))
        lack = f"{user.path.name} needs {some(names, 2)}, which {this} does not have"
        c10 = resolution.libraries.get("libc10.so")
        theirs = [name for name in user.imports if TORCH_SYMBOL.match(name)]
        is_new = any(_NEW_CXX_ABI in name for name in theirs)
        tells = is_new or any("Ss" in u.name for u in unmet)  # That is the old std::string.
        offered = [name for name in c10.exports if name.startswith("_ZN3c10")] if c10 else []
        if offered and tells and is_new != any(_NEW_CXX_ABI in name for name in offered):
            lack += f". It has _GLIBCXX_USE_CXX11_ABI={is_new:d}, and torch has {not is_new:d}"
        if torch and torch.cuda and user.cuda_major not in (None, torch.cuda.major):
            lack += f". It is also for CUDA {user.cuda_major}, and torch for CUDA {torch.cuda}"
        return Cause(f"was built for another torch's C++ ABI: {lack}", self._for_this_torch)

    def _for_this_torch(self) -> str:
        package, torch = self.package, self.installed.by_name.get("torch")
        if not (torch and (wanted := package.unmet_by(torch))):
            return fixes.another_build(package, str(torch or "this torch"))
        both = "--only-binary", package.name, package.name, f"torch=={torch.version}"
        return fixes.another_build(
            package,
            str(torch),
            f"take the release that goes with this torch: {fixes.install(package, *both)}",
            f"take the torch that it asks for: {fixes.install(package, wanted)}",
        )

    def _missing(self, unmet: Unmet, linker: Linker) -> Cause:
        name, need = unmet.name, f"{unmet.user.path.name} needs {unmet.name}"
        if (recorded := self.installed.files.get(name)) and not recorded.exists():
            return self.damage(recorded, "is gone")
        on_path = f"add {recorded.parent} to LD_LIBRARY_PATH" if recorded else ""
        if wanted := CUDA_LIBRARY.match(name):
            found = filter(None, map(CUDA_LIBRARY.match, [*self.installed.files, *linker.fallback]))
            if others := {m[2] for m in found if m[1] == wanted[1]} - {wanted[2]}:
                return self._other_cuda(unmet, wanted[1], max(others, key=int), on_path)
        if recorded:
            fix = f"It is installed, so {on_path}."
        elif wanted:
            fix = f"Install NVIDIA's wheel or toolkit that has {name}. `pip check` may name it."
        else:
            fix = f"Install the system's package that has {name}: `apt-file search` finds it."
        message = f"cannot load: {need}, which the dynamic loader does not find"
        return Cause(message, lambda: fix, is_grave=False)

    def _other_cuda(self, unmet: Unmet, stem: str, number: str, on_path: str) -> Cause:
        """This environment has the library `stem`, with that number in its name."""
        user, is_cudnn = unmet.user, stem.startswith("cudnn")
        if is_cudnn:
            built, here = "another major version of cuDNN", f"cuDNN {number}"
        else:
            built = (
                f"CUDA {user.cuda_major}" if user.cuda_major else "another major version of CUDA"
            )
            here = f"CUDA {self._cuda.major}" if self._cuda else f"lib{stem}.so.{number}"
        otherwise = f" It may also do to {on_path}." * bool(on_path)
        return Cause(
            f"was built for {built}: {user.path.name} needs {unmet.name}, and this environment "
            f"has lib{stem}.so.{number}",
            lambda: fixes.another_build(self.package, here) + otherwise,
            is_grave=user.has_gpu_code or not is_cudnn,  # Bindings to cuDNN are often optional.
        )

    def _outdated(self, unmet: Unmet, resolution: Resolution) -> Cause:
        supplier = unmet.supplier or _likely_supplier(unmet, resolution)
        need = f"cannot load: {unmet.user.path.name} needs {readable(unmet.name)}"
        if supplier is None:
            message = f"{need}, which none of its libraries has"
            return Cause(
                message, lambda: fixes.another_build(self.package, "this system"), is_grave=False
            )
        file = Path(os.path.normpath(supplier.path))
        owners = self.installed.owners_of(file)
        if len(owners) > 1:
            return self.conflict(file, owners, f"{need}, which {file.name} lacks")
        if not owners:
            newer = f"use a system, a container or a conda package with a newer {file.name}"
            return Cause(
                f"{need}, and {file} is too old to have it",
                lambda: fixes.another_build(self.package, "this system", newer),
            )
        users = [self.package, *self.installed.owners_of(unmet.user.path)]
        asked = next(filter(None, (user.unmet_by(owners[0]) for user in users)), None)
        command = fixes.install(owners[0], *([asked] if asked else ["--upgrade", owners[0].name]))
        return Cause(
            f"{need}, and the {file.name} of {owners[0]} does not have it",
            lambda: f"Install the release that it needs: {command}.",
        )


def _is_torchs(unmet: Unmet) -> bool:
    return bool((TORCH_SYMBOL if unmet.kind == "symbol" else TORCH_LIBRARY).match(unmet.name))


def _likely_supplier(unmet: Unmet, resolution: Resolution) -> Linkage | None:
    """A symbol does not say where it is from, but C libraries put their name in each of theirs."""
    start = f"lib{unmet.name.lstrip('_')}".lower()
    for length in range(12, 5, -1):
        for name in unmet.user.needed:
            if name.lower().startswith(start[:length]):
                return resolution.libraries.get(name)
    return None


def _shadowing(
    unmet: Unmet, folder: str, shadows: Sequence[Linkage], without: Resolution
) -> Cause | None:
    """It is to blame if the library that it hides has what is lacking, or does not need it."""
    if any(other.name == unmet.name for other in without.unmet):
        return None
    pairs = [
        (s, hidden) for s in shadows if (hidden := without.libraries.get(s.soname or s.path.name))
    ]
    pairs.sort(key=lambda p: not (unmet.name in p[1].exports | p[1].versions or p[0] is unmet.user))
    if not pairs:
        return None
    shadow, hidden = pairs[0]
    return Cause(
        f"cannot load: {unmet.user.path.name} needs {readable(unmet.name)}. LD_LIBRARY_PATH "
        f"makes it take {shadow.path}, in place of {os.path.normpath(hidden.path)}, which works",
        lambda: f"Remove {folder} from LD_LIBRARY_PATH.",
        "shadowed-library",
    )
