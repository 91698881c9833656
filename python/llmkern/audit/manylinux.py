"""What a manylinux tag promises of a system, according to auditwheel's policies."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from auditwheel.architecture import Architecture
from auditwheel.libc import Libc
from auditwheel.policy import Policy, WheelPolicies

from llmkern.audit.linkage import Linkage
from llmkern.runtime.manifest import numbers

OLDEST_GLIBC = "2.17"
_TAG = re.compile(r"manylinux_(\d+)_(\d+)_(\w+)")


@dataclass(frozen=True)
class Promise:
    """A wheel with this tag runs on every system of that processor with that glibc or a later."""

    tag: str
    glibc: str
    processor: str

    @classmethod
    def of(cls, tag: str) -> "Promise | None":
        """None if it is no manylinux tag."""
        policies = _policies(tag.partition("_")[2])
        spelt_out = next((policy.name for policy in policies if tag in policy.aliases), tag)
        match = _TAG.fullmatch(spelt_out)
        return cls(tag, f"{match[1]}.{match[2]}", match[3]) if match else None

    @classmethod
    def widest(cls, tags: Iterable[str]) -> "Promise | None":
        promises = filter(None, map(cls.of, tags))
        return min(promises, key=lambda promise: numbers(promise.glibc), default=None)

    def allows(self, library: str) -> bool:
        """Whether every such system has a library of that name."""
        is_loader = library.startswith(("ld-linux", "ld64.so"))
        return is_loader or not self._policy or library in self._policy.whitelist

    def offers(self, version: str) -> bool:
        """Whether every such system has a symbol version, such as GLIBCXX_3.4.24."""
        family, _, number = version.partition("_")
        offered = self._policy.symbol_versions if self._policy else {}
        return number in offered.get(family, [number])

    def excess(self, library: Linkage) -> list[str]:
        """The versions that `library` needs of the system's libraries, and cannot count on.

        Those of glibc are left out: the tag itself gives that limit.
        """
        needed = library.needed_versions.items()
        names = (name for file, names in needed if self.allows(file) for name in names)
        excess = {name for name in names if not (name.startswith("GLIBC_") or self.offers(name))}
        return sorted(excess, key=lambda name: (name.startswith("GLIBCXX"), len(name), name))

    @property
    def _policy(self) -> Policy | None:
        """A tag between two policies promises no more than the older does."""
        policies = _policies(self.processor)
        fitting = (p for p in policies if numbers(_promise(p).glibc) <= numbers(self.glibc))
        return next(fitting, policies[-1] if policies else None)


def oldest_tag(libraries: Iterable[Linkage], *, floor: str = OLDEST_GLIBC) -> str:
    """The manylinux tag for the most systems that all of `libraries` run on, such as
    manylinux_2_28_x86_64, or else linux_x86_64.

    It goes by the versions that they need of glibc, libstdc++ and libgcc. Whether their other
    libraries are bundled or supplied is for the audit to say.
    """
    libraries = list(libraries)
    glibc = max(map(numbers, [floor, *(library.glibc for library in libraries)]))
    processor = libraries[0].processor
    for promise in map(_promise, _policies(processor)[::-1]):
        if numbers(promise.glibc) >= glibc and not any(map(promise.excess, libraries)):
            return promise.tag
    return f"linux_{processor}"


def _promise(policy: Policy) -> Promise:
    promise = Promise.of(policy.name)
    assert promise
    return promise


@cache
def _policies(processor: str) -> list[Policy]:
    """The newest first. The list is empty for a processor that auditwheel does not know."""
    if processor not in Architecture.__members__:
        return []
    policies = WheelPolicies(libc=Libc.GLIBC, arch=Architecture[processor])
    return [policy for policy in policies if policy is not policies.linux]
