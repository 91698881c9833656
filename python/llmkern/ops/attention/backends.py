"""Which kernels an attention call gets, as a pure function of its shapes, options and GPU."""

from dataclasses import dataclass
from functools import cache

from llmkern.ops.attention.problem import Problem
from llmkern.runtime.errors import KernelUnavailableError
from llmkern.runtime.loader import Support

# For each backend, its kernel family and its op.
KERNELS = {
    "fa2": ("fa2", "fa2"),
    "fa3": ("fa3", "fa3"),
    "decode": ("paged_attention", "decode"),
}

_ALL = 1 << 30  # More queries than any sequence can have.
_WARP_ROWS = 16  # A row is one query of one head. These are the sizes of the kernels' tiles.
_MIXED_ROWS = 32
_BLOCK_ROWS = 64
_FEW_TILES = 48  # Under half the multiprocessors of a datacentre GPU.


@dataclass(frozen=True)
class Choice:
    """The kernels that a call gets, in the order of their launch, and why."""

    kernels: tuple[str, ...]
    reason: str
    short_queries: int = 0  # Sequences with no more queries than this go to "decode".

    def __str__(self) -> str:
        return f"{' and '.join(self.kernels)}: {self.reason}"


def choose(problem: Problem, fa3: Support) -> Choice:
    """`fa3` says whether that family can run on the problem's device."""
    if problem.backend is not None:
        if problem.backend == "fa3":
            _require_fa3(problem, fa3)
        return _REQUESTED[problem.backend]

    group = problem.group
    queries, keys = problem.max_seqlen_q, problem.max_seqlen_k
    rows = queries * group
    if problem.num_splits > 1:
        return _SPLITS_REQUESTED
    if queries == 1 or rows <= _WARP_ROWS:
        return _FEW_QUERIES
    if keys >= 8 * queries and keys >= 256:
        if rows <= _BLOCK_ROWS:
            return _FEW_QUERIES
        tiles = problem.q.numel() // problem.q.shape[-1] // _BLOCK_ROWS
        if keys >= 2048 and tiles <= _FEW_TILES and problem.num_splits != 1:
            return _FEW_TILES_OF_QUERIES

    prefill = _prefill(problem, fa3)
    if _may_hold_decodes(problem):
        short = max(_MIXED_ROWS // group, 1)
        reason = f"{prefill.reason}, and sequences of up to {short} queries decode"
        return Choice((*prefill.kernels, "decode"), reason, short)
    return prefill


def _prefill(problem: Problem, fa3: Support) -> Choice:
    """The kernel for sequences with many queries."""
    if not fa3:
        return _fa2_because(fa3.error.message if fa3.error else fa3.reason)
    if options := _options_beyond_fa3(problem):
        return _fa2_because(options)
    if problem.max_seqlen_q * problem.group <= _BLOCK_ROWS:
        return _SHORT_SEQUENCES
    return _HOPPER


@cache
def _fa2_because(obstacle: str) -> Choice:
    return Choice(("fa2",), f"{_MANY_QUERIES}, but {obstacle.removesuffix('.')}")


def _options_beyond_fa3(problem: Problem) -> str:
    """What fa3 cannot do for this problem on any GPU, or nothing."""
    k, v = problem.k, problem.v
    options = []
    if k.dtype != problem.q.dtype:
        options.append("an FP8 cache")
    if not (k.stride(-3) and v.stride(-3)) and k.shape[-3] > 1 and k.numel():
        options.append("k or v with a stride of 0 between tokens")
    return f"fa3 does not take {', or '.join(options)}" if options else ""


def _require_fa3(problem: Problem, fa3: Support) -> None:
    """Raise one error with every reason: the GPU, the build and the options."""
    options = _options_beyond_fa3(problem)
    if options:
        message = f"{fa3.error.message}\nBesides, {options}." if fa3.error else f"{options}."
        raise KernelUnavailableError(
            message,
            fix='Leave out backend="fa3" to use fa2 instead.',
            code=fa3.error.code if fa3.error else "unsupported-option",
        )
    if fa3.error:
        raise type(fa3.error)(fa3.error.message, fix=fa3.error.fix, code=fa3.error.code)


def _may_hold_decodes(problem: Problem) -> bool:
    """Whether a ragged batch can have few queries on many keys. Only the device knows for sure."""
    if problem.cu_seqlens_q is None or problem.batch * problem.max_seqlen_q <= problem.q.shape[0]:
        return False
    return problem.block_table is not None or problem.k.shape[0] > problem.q.shape[0]


_REQUESTED = {
    backend: Choice((backend,), f'backend="{backend}" asks for it', _ALL * (backend == "decode"))
    for backend in KERNELS
}
_SPLITS_REQUESTED = Choice(("decode",), "num_splits asks for the keys to be split", _ALL)
_FEW_QUERIES = Choice(("decode",), "with so few queries, reading the keys takes the time", _ALL)
_FEW_TILES_OF_QUERIES = Choice(
    ("decode",), "the queries cannot fill the GPU unless their keys are split", _ALL
)
_MANY_QUERIES = "there are enough queries to fill the tensor cores"
_HOPPER = Choice(("fa3",), f"{_MANY_QUERIES}, and Hopper's are fastest with fa3")
_SHORT_SEQUENCES = Choice(("fa2",), "the sequences would leave half of fa3's tiles empty")
