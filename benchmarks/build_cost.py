"""What building costs: each variant cold and warm, each wheel's size, and flash-attn beside it.

    python benchmarks/build_cost.py [--cuda 12.9] [--out DIR]
    python benchmarks/build_cost.py --peer flash_attn-2.8.3     # its unpacked source distribution

A cold build has ccache compile everything anew. Toolchains are fetched before the clock starts.
"""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from cost import Cost

from llmkern.build import cmake
from llmkern.build.watch import Watch
from llmkern.project import plan
from llmkern.project.project import Project
from llmkern.project.request import Request
from llmkern.runtime.manifest import Variant

PROJECT = Project.at(Path(__file__).parents[1])
ATTENTION = "fa2", "paged_attention", "rotary"
PEER_SAMPLE = "hdim64_fp16", "hdim128_bf16_causal", "split_hdim256_fp16"


def cold_cost(*command: str | Path) -> Cost:
    cost = Cost()
    cost.run(*command, cwd=PROJECT.root, env=os.environ | {"CCACHE_RECACHE": "1"}, check=True)
    return cost


def matrix(cudas: list[str], scratch: Path, out: Path) -> None:
    print("| Wheel | Cold CPU s | Cold wall s | Largest job GB | Warm wall s | MB |")
    print("| --- | --: | --: | --: | --: | --: |")
    for row, variants in plan.plan(PROJECT.matrix, Request.parse(cudas)).items():
        PROJECT.toolchain(row.cuda)
        for variant in [*variants, None]:
            options = "--cuda", str(row.cuda), *(["--arch", str(variant.target)] if variant else [])
            folder = scratch if variant else out
            build = sys.executable, "-m", "llmkern", "build", "--json", "--out", folder, *options
            cells = [variant.name if variant else f"**{row.label}**", "", "", ""]
            if variant:
                cold = cold_cost(*build)
                cells[1:] = (
                    f"{cold.cpu_seconds:.0f}",
                    f"{cold.seconds:.0f}",
                    f"{cold.megabytes / 1e3:.1f}",
                )
            warm = Cost()
            (built,) = json.loads(warm.run(*build, cwd=PROJECT.root, check=True))
            megabytes = Path(built["wheel"]).stat().st_size / 1e6
            cells += f"{warm.seconds:.1f}", f"{megabytes:.1f}"
            print(f"| {' | '.join(cells)} |", flush=True)


def sm80_variant(cuda: str) -> Variant:
    (variant,) = plan.variants_in(plan.plan(PROJECT.matrix, Request.parse([cuda], ["sm80"])))
    return variant


def compile_attention(cuda: str, scratch: Path) -> None:
    ours = replace(sm80_variant(cuda), kernels=ATTENTION)
    cmake.compile_variants(PROJECT, [ours], PROJECT.toolchain(ours.cuda), scratch, Watch())


def against_peer(source: Path, cuda: str, scratch: Path) -> None:
    tools = PROJECT.toolchain(sm80_variant(cuda).cuda)
    cost = cold_cost(sys.executable, Path(__file__).absolute(), "--attention-only", "--cuda", cuda)
    print(f"llmkern, {', '.join(ATTENTION)}: {cost}")

    kernels = source / "csrc/flash_attn/src"
    torch_headers = Path(find_spec("torch").origin).with_name("include")
    command = [
        *(tools.nvcc, "-ccbin", tools.cxx, "-c", "-o", scratch / "peer.o", "-arch=sm_80", "-O3"),
        *("--expt-relaxed-constexpr", "--expt-extended-lambda", "--use_fast_math", "-std=c++20"),
        "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE",  # A CPU build of torch lacks that header.
        *(f"-I{folder}" for folder in (kernels, source / "csrc/cutlass/include", torch_headers)),
    ]
    seconds = []
    for name in PEER_SAMPLE:
        file = kernels / f"flash_fwd_{name}_sm80.cu"
        peer = cold_cost(*command, file)
        seconds.append(peer.cpu_seconds)
        print(f"flash-attn, {file.name}: {peer}", flush=True)
    files = len(list(kernels.glob("flash_fwd_*.cu")))
    total = files * sum(seconds) / len(seconds)
    print(
        f"Scaled to its {files} forward files: {total:.0f} CPU s, "
        f"{total / cost.cpu_seconds:.0f} times ours"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cuda", action="append", default=[])
    parser.add_argument("--out", type=Path, help="keep each row's wheel here")
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--attention-only", action="store_true", help="only compile our attention")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        os.environ.pop("CCACHE_REMOTE_STORAGE", None)
        os.environ.pop("TORCH_CUDA_ARCH_LIST", None)
        cuda = (arguments.cuda or ["13.0"])[0]
        if arguments.attention_only:
            compile_attention(cuda, scratch)
        elif arguments.peer:
            against_peer(arguments.peer.absolute(), cuda, scratch)
        else:
            matrix(arguments.cuda, scratch, (arguments.out or scratch).absolute())
