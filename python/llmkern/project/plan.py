"""What a request builds: its variants, the kernels in each, and why the rest are left out."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from llmkern.project.matrix import Kernel, Matrix, Toolkit, unknown_to
from llmkern.project.request import Request
from llmkern.runtime.errors import RequestError
from llmkern.runtime.machine import Driver
from llmkern.runtime.manifest import Variant
from llmkern.runtime.targets import SMS, CudaVersion, Target


@dataclass(frozen=True)
class Row:
    """The variants of one CUDA version."""

    toolkit: Toolkit
    variants: tuple[Variant, ...]
    notes: tuple[str, ...] = ()

    @property
    def cuda(self) -> CudaVersion:
        return self.toolkit.version

    @property
    def label(self) -> str:
        """The local version of its wheel: `cu129`, or `cu129.sm80` for part of the row."""
        targets = [variant.target for variant in self.variants]
        sms = [] if set(targets) == set(self.toolkit.targets) else [f"sm{t.sm}" for t in targets]
        return ".".join([self.cuda.tag, *sms])


def plan(matrix: Matrix, request: Request) -> list[Row]:
    """One row for each CUDA version asked for or, with none, for each that knows the targets."""
    cudas = request.cudas or _capable(matrix, request.targets)
    return [plan_row(matrix, toolkit(matrix, cuda), request.targets) for cuda in cudas]


def buildable(matrix: Matrix) -> list[Variant]:
    """Every variant that some request builds."""
    variants: dict[str, Variant] = {}
    for row, sm in product(matrix.toolkits.values(), SMS):
        with suppress(RequestError):
            variants |= {v.name: v for v in plan_row(matrix, row, [Target(sm)]).variants}
    return list(variants.values())


def rows_left_out(matrix: Matrix, request: Request) -> list[str]:
    """Why each CUDA version that `plan` passes over is left out."""
    return [
        unknown_to(target, cuda)
        for cuda, row in matrix.toolkits.items()
        for target in request.targets
        if not request.cudas and not _serving(row, target)
    ]


def default_cuda(matrix: Matrix, targets: Sequence[Target], driver: Driver | None) -> CudaVersion:
    """The newest version that `driver` supports. Without a driver, the one that most support."""
    capable = _capable(matrix, targets)
    major = max(capable[0].major, driver.cuda.major if driver else 0)
    return max(cuda for cuda in capable if cuda.major <= major)


def plan_row(matrix: Matrix, toolkit: Toolkit, wanted: Sequence[Target] = ()) -> Row:
    built: dict[int, Target] = {}
    notes = []
    # Where two requests name one SM, the later and more specific is built.
    for target in sorted(wanted or toolkit.targets, key=lambda target: target.specificity):
        serving = _serving(toolkit, target)
        if serving is None:
            raise _impossible(matrix, toolkit.version, target)
        built[serving.sm] = serving
        if serving.sm != target.sm or target.suffix not in ("", serving.suffix):
            notes.append(f"{target} is served by the code for {serving}.")
    variants = (_variant(matrix, toolkit.version, target) for target in sorted(built.values()))
    return Row(toolkit, tuple(variants), tuple(notes))


def _serving(toolkit: Toolkit, wanted: Target) -> Target | None:
    """The row's target that runs on that GPU, or else `wanted` itself if nvcc knows it."""
    fitting = [target for target in toolkit.targets if target.runs_on(wanted.sm)]
    if fitting:
        return max(fitting, key=lambda target: target.specificity)
    return wanted if wanted.known_to(toolkit.version) else None


def _capable(matrix: Matrix, targets: Sequence[Target]) -> list[CudaVersion]:
    if capable := _rows_serving(matrix, targets):
        return capable
    for target in targets:
        if not _rows_serving(matrix, [target]):
            raise _impossible(matrix, max(matrix.toolkits), target)
    raise RequestError(
        f"No one CUDA version compiles for all of {', '.join(map(str, targets))}.",
        fix="Build them separately.",
    )


def _rows_serving(matrix: Matrix, targets: Sequence[Target]) -> list[CudaVersion]:
    rows = matrix.toolkits.items()
    return [cuda for cuda, toolkit in rows if all(_serving(toolkit, t) for t in targets)]


def _impossible(matrix: Matrix, cuda: CudaVersion, target: Target) -> RequestError:
    if working := _rows_serving(matrix, [target]):
        fix = f"Choose CUDA {_either(working)} for sm{target.sm}."
    else:
        fix = f"Add CUDA {target.first_cuda} to the matrix file and run `llmkern lock`."
    return RequestError(unknown_to(target, cuda), fix=fix)


def toolkit(matrix: Matrix, cuda: CudaVersion) -> Toolkit:
    if cuda not in matrix.toolkits:
        raise RequestError(
            f"CUDA {cuda} is not in the matrix of {matrix.package}.",
            fix=f"Choose {_either(list(matrix.toolkits))}. A build runs on any driver of its major "
            "version. To add a version, list it in build_matrix.toml and run `llmkern lock`.",
        )
    return matrix.toolkits[cuda]


def _variant(matrix: Matrix, cuda: CudaVersion, target: Target) -> Variant:
    obstacles = {
        name: "; ".join(_obstacles(kernel, cuda, target.sm))
        for name, kernel in matrix.kernels.items()
    }
    skipped = {name: why for name, why in obstacles.items() if why}
    variant = Variant(
        cuda, target, tuple(name for name in obstacles if name not in skipped), skipped
    )
    if not variant.kernels:
        reasons = "".join(f"\n  {name} {why}" for name, why in skipped.items())
        raise RequestError(
            f"{variant.name} would hold no kernel.{reasons}",
            fix="Leave that architecture out, or add a [kernels.NAME] table to the matrix file.",
        )
    return variant


def _obstacles(kernel: Kernel, cuda: CudaVersion, sm: int) -> Iterator[str]:
    if kernel.sms is not None and sm not in kernel.sms:
        yield f"needs {_either([f'sm{n}' for n in kernel.sms])}, and this variant is for sm{sm}"
    elif sm < kernel.min_sm:
        yield f"needs sm{kernel.min_sm} or newer, and this variant is for sm{sm}"
    elif not any(source.applies_to(sm) for source in kernel.sources):
        yield f"has no source for sm{sm}"
    if cuda < (needed := kernel.min_cuda.get(sm, cuda)):
        yield f"needs CUDA {needed} or newer, and this variant is built with {cuda}"


def _either(choices: Sequence[object]) -> str:
    *most, last = map(str, choices)
    return f"{', '.join(most)} or {last}" if most else last
