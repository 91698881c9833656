"""Packages that other programs use whenever Python finds them, so that a false one stops them."""

from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from llmkern.audit.findings import Finding
from llmkern.doctor import imports
from llmkern.doctor.distributions import Distribution
from llmkern.doctor.environment import Environment


@dataclass(frozen=True)
class OptionalPackage:
    name: str
    module: str  # One that only the real package has, and that loads what it needs.
    needs_extension: bool = False  # Whether it is of no use without a `_C*.so`.

    def finding(self, environment: Environment) -> Finding | None:
        """Its own distribution is judged with all the others. Anything else is imported."""
        attempt = imports.ask("locate", self.name, timeout=environment.timeout)
        if attempt.places and not attempt.hollow:
            place = Path(attempt.places[0])
            owner = Distribution.of(place)
            if self.needs_extension and not any(place.glob("_C*.so")):
                attempt = replace(attempt, error=f"it has no compiled extension, {self.name}._C")
            elif not (owner and owner.name.startswith(canonicalize_name(self.name))):
                attempt = imports.ask("try_imports", self.module, timeout=environment.timeout)
                attempt = replace(attempt, places=(str(place),))
        return environment.failure(self.name, attempt, "warning")
