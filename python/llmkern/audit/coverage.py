"""Which of a library's kernels run on which GPU."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from llmkern.audit.drivers import cuda_of_ptx
from llmkern.audit.fatbin import Entry
from llmkern.audit.kernels import Kernels
from llmkern.runtime.targets import CudaVersion, Target


@dataclass(frozen=True)
class Unit:
    """One compiled source file. Projects often compile each for different targets."""

    sass: frozenset[Target]
    ptx: frozenset[Target]
    kernels: frozenset[str]
    ptx_cuda: CudaVersion | None = None  # What a driver must implement to compile its PTX.
    traps: Mapping[int, frozenset[str]] = field(default_factory=dict)  # For each GPU asked about.

    @classmethod
    def of(cls, entries: Sequence[Entry], sms: Iterable[int] = ()) -> "Unit":
        chosen = {sm: entry for sm in sms if (entry := loaded_on(sm, entries))}
        # Every entry has the same kernels, and the smallest cubin is the quickest to ask.
        sample = min(chosen.values() or entries, key=lambda e: (e.kind == "ptx", e.size))
        kernels_of = cache(partial(Kernels.of, find_traps=bool(chosen)))
        ptx = [entry for entry in entries if entry.kind == "ptx"]
        return cls(
            sass=frozenset(entry.target for entry in entries if entry.kind == "sass"),
            ptx=frozenset(entry.target for entry in ptx),
            kernels=kernels_of(sample).names,
            ptx_cuda=max((cuda_of_ptx(*entry.version) for entry in ptx), default=None),
            traps={sm: kernels_of(entry).traps for sm, entry in chosen.items()},
        )


@dataclass(frozen=True)
class Coverage:
    """A library's kernels on one GPU."""

    native: frozenset[str]
    from_ptx: frozenset[str]  # The driver has to compile these first.
    missing: frozenset[str]
    traps: frozenset[str]  # These load, and stop the process when they run.
    ptx_cuda: CudaVersion | None  # What the driver must implement for `from_ptx`.

    @classmethod
    def of(cls, units: Sequence[Unit], sm: int) -> "Coverage":
        native: set[str] = set()
        from_ptx: set[str] = set()
        missing: set[str] = set()
        traps: set[str] = set()
        cudas = []
        for unit in units:
            working = unit.kernels - unit.traps.get(sm, frozenset())
            traps |= unit.kernels - working
            if any(target.runs_on(sm) for target in unit.sass):
                native |= working
            elif any(_ptx_compiles_for(target, sm) for target in unit.ptx):
                from_ptx |= working
                cudas += [unit.ptx_cuda] if working and unit.ptx_cuda else []
            else:
                missing |= working
        running = frozenset(native | from_ptx)
        return cls(
            native=frozenset(native),
            from_ptx=running - native,
            missing=frozenset(missing - running - traps),
            traps=frozenset(traps - running),
            ptx_cuda=max(cudas, default=None),
        )

    @property
    def total(self) -> int:
        return len(self.native) + len(self.from_ptx) + len(self.missing) + len(self.traps)

    @property
    def verdict(self) -> str:
        if self.missing or self.traps:
            return "partly" if self.native or self.from_ptx else "no"
        return "from-ptx" if self.from_ptx else "yes"


def loaded_on(sm: int, entries: Iterable[Entry]) -> Entry | None:
    """The entry that the driver takes: machine code before PTX, and the closest target."""
    fits = {"sass": Target.runs_on, "ptx": _ptx_compiles_for}
    fitting = (entry for entry in entries if fits[entry.kind](entry.target, sm))
    return max(fitting, key=lambda e: (e.kind == "sass", e.target.specificity), default=None)


def _ptx_compiles_for(target: Target, sm: int) -> bool:
    return target.runs_on(sm) if target.suffix else target.sm <= sm
