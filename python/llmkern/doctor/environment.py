"""Every installed package that is tied to torch or CUDA, judged from its files.

A package is imported only if its files give a reason, and then to confirm that reason.
"""

import math
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from llmkern.audit.findings import Finding, Severity
from llmkern.audit.linkage import CUDA_LIBRARY, Linkage
from llmkern.audit.linker import TORCH_ROOTS
from llmkern.audit.necessity import family
from llmkern.doctor import fixes, imports
from llmkern.doctor.causes import Cause, Causes
from llmkern.doctor.distributions import Distribution
from llmkern.doctor.files import Files, uses_torch
from llmkern.doctor.gpu_packages import gpu_findings
from llmkern.doctor.imports import Attempt
from llmkern.runtime.errors import MalformedError
from llmkern.runtime.machine import Machine
from llmkern.runtime.manifest import numbers

_IMPORTS_AT_ONCE = 3


@dataclass(frozen=True)
class _Suspicion:
    cause: Cause
    library: Linkage | None = None  # The one that should not load.

    def weight(self) -> tuple[bool, float]:
        """The largest library is the one that the package exists for."""
        return self.cause.is_grave, self.library.path.stat().st_size if self.library else math.inf


@dataclass(frozen=True)
class Environment:
    files: Files
    machine: Machine
    torch: Attempt
    timeout: float

    def findings(self) -> dict[Distribution, list[Finding]]:
        """Warnings about each package but torch. NVIDIA's are judged as others use them."""
        packages = [
            p for p in self.files.tied if p.name != "torch" and not p.name.startswith("nvidia-")
        ]
        with ThreadPoolExecutor(_IMPORTS_AT_ONCE) as pool:
            judged = [pool.submit(self._judge, p, self._suspicion(p)) for p in packages]
        return {package: future.result() for package, future in zip(packages, judged, strict=True)}

    def about_torch(self) -> Iterator[Finding]:
        torch = self.files.installed.by_name.get("torch")
        if failure := self.failure("torch", self.torch, "error"):
            yield failure
        elif torch and self.machine.torch:
            yield from self._displaced(torch)

    def failure(self, name: str, attempt: Attempt, severity: Severity) -> Finding | None:
        """Why importing `name` failed, unless that is for want of a driver or of torch."""
        places = ", ".join(attempt.places)
        if places and attempt.hollow:
            return Finding(
                "broken-package",
                severity,
                f"{places} poses as {name}: Python finds the folder, but it has no __init__.py.",
                "Delete or rename that folder, or take its parent off Python's path.",
            )
        if not attempt.error or (attempt.missing_module == "torch" and name != "torch"):
            return None
        package = Distribution.of(Path(places)) if places else None
        libraries = [Path(attempt.failed_library)] if attempt.failed_library else []
        libraries += (Path(places, "lib", root) for root in TORCH_ROOTS if name == "torch")
        for library in filter(Path.is_file, libraries):
            with suppress(MalformedError):
                if cause := self._cause(
                    package or Distribution.unknown(name), library, name == "torch"
                ):
                    return _finding(str(package or f"{name} in {places}"), cause, severity)
                if not self.machine.driver and self._lacks_the_driver(library):
                    return None
        message = f"{name}{f' in {places}' * bool(places)} cannot be imported: {attempt.error}"
        fix = _import_fix(name, package, attempt)
        return Finding("broken-package", severity, f"{message.rstrip('.')}.", fix)

    def _judge(self, package: Distribution, suspicion: _Suspicion | None) -> list[Finding]:
        if suspicion and self._is_confirmed(package, suspicion):
            return [_finding(str(package), suspicion.cause, "warning")]
        with suppress(MalformedError):  # Audit is the tool for damaged GPU code.
            return list(gpu_findings(package, self.files.tied[package], self.machine))
        return []

    def _suspicion(self, package: Distribution) -> _Suspicion | None:
        """The gravest reason that the files give to doubt the package."""
        causes, libraries = (
            Causes(package, self.files.installed, self.machine),
            self.files.tied[package],
        )
        lost = next((path for path in package.libraries if path in self.files.damaged), None)
        if lost and (libraries or package.requirement_on("torch")):
            return _Suspicion(causes.damage(lost, self.files.damaged[lost]))
        if self.machine.torch is None:  # That has a finding of its own.
            libraries = [library for library in libraries if not uses_torch(package, library)]
        families: dict[str, list[Linkage]] = {}
        for library in filter(self._is_meant_for_here, libraries):
            families.setdefault(family(library.path), []).append(library)
        suspicions = []
        for alternatives in families.values():
            found = []
            for library in sorted(alternatives, key=lambda library: library.path, reverse=True):
                is_alone = not uses_torch(package, library)
                if not (cause := self._cause(package, library.path, is_alone)):
                    break
                # A plug-in may lack its libraries. What the package imports may not.
                if cause.is_grave or library.is_python_module or not is_alone:
                    found.append(_Suspicion(cause, library))
            else:
                suspicions += found[:1]
        if libraries and (cause := causes.by_versions(libraries)):
            suspicions.append(_Suspicion(cause))
        return max(suspicions, key=_Suspicion.weight, default=None)

    def _is_meant_for_here(self, library: Linkage) -> bool:
        """A package may hold a build for each Python, or for each torch, with that in its name."""
        name, torch = library.path.name, self.machine.torch
        if (named := re.search(r"torch(2)[._]?(\d\d?)(?!\d)", name)) and torch:
            return numbers(".".join(named.groups())) == numbers(torch.version)
        return ".cpython-" not in name or name.endswith(EXTENSION_SUFFIXES[0])

    def _cause(self, package: Distribution, library: Path, is_alone: bool) -> Cause | None:
        """A library that `is_alone` loads without torch, and its package finds NVIDIA's wheels."""
        causes, linker = Causes(package, self.files.installed, self.machine), self.files.linker
        own = {path.name: path for path in package.libraries}
        torch = None if is_alone or not self.torch.places else Path(self.torch.places[0])
        if torch:
            fallback = own | {Path(path).name: Path(path) for path in self.torch.mapped}
        else:
            fallback = self.files.toolkit | self.files.installed.files | own
        with suppress(MalformedError):  # A damaged library is a suspicion of its own.
            return causes.of(library, replace(linker, fallback=fallback), torch)
        return None

    def _lacks_the_driver(self, library: Path) -> bool:
        return any(unmet.is_the_drivers for unmet in self.files.linker.resolve(library).unmet)

    def _is_confirmed(self, package: Distribution, suspicion: _Suspicion) -> bool:
        library, cause = suspicion.library, suspicion.cause
        if cause.is_grave and not library:
            return True
        needs_torch = any(uses_torch(package, one) for one in self.files.tied[package])
        inside = [name for name in package.packages if library and name in library.path.parts]
        modules = ",".join(["torch"] * needs_torch + list(inside or package.packages)[:1])
        files = [str(library.path)] if library else []
        attempt = imports.ask("try_imports", modules, *files, timeout=self.timeout)
        if library and str(library.path.resolve()) in attempt.mapped:
            return False
        failed = Path(attempt.failed_library or "")
        if failed.is_file() and not self.machine.driver and self._lacks_the_driver(failed):
            return cause.is_grave
        return cause.is_grave or bool(attempt.error)

    def _displaced(self, torch: Distribution) -> Iterator[Finding]:
        """Libraries that a working torch got from elsewhere than the wheels that it asks for."""
        installed, causes = self.files.installed, Causes(torch, self.files.installed, self.machine)
        folders = {Path(folder).resolve(): folder for folder in self.files.linker.library_path}
        noted = set()
        for path in map(Path, self.torch.mapped):
            owners = installed.owners_of(path)
            if len({owner.libraries[path] for owner in owners}) > 1 and tuple(owners) not in noted:
                noted.add(tuple(owners))
                yield _finding(str(torch), causes.conflict(path, owners, "loads"), "note")
            elif not owners and path.parent in folders and (name := CUDA_LIBRARY.match(path.name)):
                hidden = installed.files.get(name[0])
                if hidden and hidden.exists() and hidden.stat().st_size != path.stat().st_size:
                    yield Finding(
                        "shadowed-library",
                        "note",
                        f"LD_LIBRARY_PATH makes {torch} load {path}, in place of {hidden}.",
                        f"If CUDA's libraries misbehave, remove {folders[path.parent]} from it.",
                    )


def _finding(package: str, cause: Cause, severity: Severity) -> Finding:
    return Finding(cause.code, severity, f"{package} {cause.message}.", cause.fix())


def _import_fix(name: str, package: Distribution | None, attempt: Attempt) -> str:
    look = f"`python -c 'import {name}'` shows where it fails."
    if not attempt.places:
        return f"{look} If it is only slow, raise --timeout."
    if package is None:
        return (
            "No installer put it there. If it is a checkout, build it or start Python elsewhere; "
            "otherwise remove it."
        )
    if package.has_lost_files():
        return f"Some files of {package} are gone. Put them back: {fixes.restore(package)}."
    if (needed := (attempt.missing_module or name).partition(".")[0]) != name:
        return f"Install what has the module {needed}. `{package.pip} check` may name it."
    return f"{look} It is from {package}. Try another release, or {fixes.uninstall(package)}."
