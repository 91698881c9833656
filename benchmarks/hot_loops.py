"""The plain loops of FA2 and FA3 beside vLLM's, as `llmkern inspect` counts them. It needs no GPU.

    python benchmarks/hot_loops.py LLMKERN VLLM

Each is a wheel, a folder or a library. The first must hold sm80 and sm90. The exit status is 1 if
one of llmkern's loops has more instructions or stall counts for each FLOP than vLLM's best.
"""

import re
import sys
from collections import defaultdict

from llmkern.audit.loops import find_loops
from llmkern.audit.machine_code import find_kernels
from llmkern.audit.sass import disassemble
from llmkern.toolchain.disassembler import nvdisasm_for

# The bf16 kernels, causal or not, without softcap, window, ALiBi, dropout or split keys. In each
# pattern, `dim` is the head size. vLLM's FA3 tiles of 64 rows are for decoding.
ANY = r"\w+"
OUR_FA2 = r"fa2::Config<llmkern::BFloat16, llmkern::BFloat16, (?P<dim>\d+), {}>, [\w:]+NoExtras"
THEIR_FA2 = (  # The second kernel is the one for a paged cache.
    r"flash_fwd(?P<paged>_splitkv)?_kernel<\w+<(?P<dim>\d+), {}.*bfloat16_t> >, (?(paged)|false, )"
    rf"{ANY}, false, false, {ANY}, true, false, false(?(paged), false)>"
)
NARROW = r"64, (64|(?<=<64, 64, )128), "  # At head size 64, it has no tile of 64 keys.
KERNELS = {
    "FA2, 128 rows": (80, OUR_FA2.format("true"), THEIR_FA2.format("")),
    "FA2, 64 rows": (80, OUR_FA2.format("false"), THEIR_FA2.format(NARROW)),
    "FA3": (
        90,
        r"fa3::Config<llmkern::BFloat16, llmkern::BFloat16, (?P<dim>\d+), \d, false>",
        r"FwdSm90<2, [^ ]+ [^ ]+ [^ ]+ >, cute::tuple<cute::C<1\d\d>, [^ ]+ "
        r"cute::C<(?P<dim>\d+)> >, (?P=dim), cutlass::bfloat16_t, float, [\w:]+, "
        rf"{ANY}, false, false, {ANY}, false, false, "
        rf"false, ({ANY}, ){{4}}false, false, cutlass::bfloat16_t",
    ),
}


def counts(path, pattern, sm):
    """For each head size, every kernel's instructions and stall counts for each MiFLOP."""
    kernels, found = list(find_kernels(path, pattern, [sm])), defaultdict(list)
    if not kernels:
        sys.exit(f"{path} has no kernel for sm{sm} like {pattern}")
    listings = disassemble(kernels, nvdisasm_for(kernels[0].target))
    for kernel, code in zip(kernels, listings, strict=True):
        loop, dim = find_loops(code)[0], int(re.search(pattern, kernel.name)["dim"])
        found[dim].append((loop.per_miflop(len(loop.path)), loop.per_miflop(loop.stalls)))
    return found


def main(llmkern, vllm):
    print("| Kernel | Head size | Instructions | vLLM's | Stall counts | vLLM's |")
    print("|---|--:|--:|--:|--:|--:|")
    behind = False
    for name, (sm, our_pattern, their_pattern) in KERNELS.items():
        ours, theirs = counts(llmkern, our_pattern, sm), counts(vllm, their_pattern, sm)
        for dim in sorted(ours.keys() & theirs.keys()):
            worst = map(max, zip(*ours[dim], strict=True))
            best = map(min, zip(*theirs[dim], strict=True))
            pairs = list(zip(worst, best, strict=True))
            behind |= any(own > other for own, other in pairs)
            cells = " | ".join(f"{own:.0f} | {other:.0f}" for own, other in pairs)
            print(f"| sm{sm} {name} | {dim} | {cells} |")
    return behind


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
