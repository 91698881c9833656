"""What building costs: each variant cold and warm, each wheel's size, and flash-attn beside it.

    python benchmarks/build_cost.py [--cuda 12.9] [--out DIR]
    python benchmarks/build_cost.py --peer flash_attn-2.8.3     # its unpacked source distribution

A cold build has ccache compile everything anew. Toolchains are fetched before the clock starts.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from llmkern.build import cmake
from llmkern.project import plan
from llmkern.project.project import Project
from llmkern.project.request import Request

PROJECT = Project.at(Path(__file__).parents[1])
ATTENTION = "fa2", "paged_attention", "rotary"
PEER_SAMPLE = "hdim64_fp16", "hdim128_bf16_causal", "split_hdim256_fp16"


@dataclass
class Cost:
    wall: float
    cpu: float
    peak_gb: float  # Of the largest single process.


def _cold_cost(work: Callable[[], object]) -> Cost:
    os.environ["CCACHE_RECACHE"] = "1"
    start = time.monotonic()
    work()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Cost(time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20)


def measure(work: Callable[[], object]) -> Cost:
    with ProcessPoolExecutor(1) as fresh_process:
        return fresh_process.submit(_cold_cost, work).result()


def build(out: Path, *options: str) -> Path:
    command = [sys.executable, "-m", "llmkern", "build", "--json", "--out", str(out), *options]
    result = subprocess.run(command, cwd=PROJECT.root, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return Path(json.loads(result.stdout)[0]["wheel"])


def matrix(cudas: list[str], scratch: Path, out: Path) -> None:
    print("| Wheel | Cold CPU s | Cold wall s | Largest job GB | Warm wall s | MB |")
    print("| --- | --: | --: | --: | --: | --: |")
    for row, variants in plan.plan(PROJECT.matrix, Request.parse(cudas)).items():
        PROJECT.toolchain(row.cuda)
        for variant in [*variants, None]:
            options = "--cuda", str(row.cuda), *(["--arch", str(variant.target)] if variant else [])
            work = partial(build, scratch if variant else out, *options)
            cells = [variant.name if variant else f"**{row.label}**", "", "", ""]
            if variant:
                cold = measure(work)
                cells[1:] = f"{cold.cpu:.0f}", f"{cold.wall:.0f}", f"{cold.peak_gb:.1f}"
            start = time.monotonic()
            megabytes = work().stat().st_size / 1e6
            cells += f"{time.monotonic() - start:.1f}", f"{megabytes:.1f}"
            print(f"| {' | '.join(cells)} |", flush=True)


def against_peer(source: Path, cuda: str, scratch: Path) -> None:
    (variant,) = plan.variants_in(plan.plan(PROJECT.matrix, Request.parse([cuda], ["sm80"])))
    tools = PROJECT.toolchain(variant.cuda)
    ours = replace(variant, kernels=ATTENTION)
    cost = measure(partial(cmake.compile_variants, PROJECT, [ours], tools, scratch))
    print(f"llmkern, {', '.join(ATTENTION)}: {cost.cpu:.0f} CPU s, {cost.peak_gb:.1f} GB")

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
        peer = measure(partial(subprocess.run, [*command, file], check=True))
        seconds.append(peer.cpu)
        print(f"flash-attn, {file.name}: {peer.cpu:.0f} CPU s, {peer.peak_gb:.1f} GB", flush=True)
    files = len(list(kernels.glob("flash_fwd_*.cu")))
    total = files * sum(seconds) / len(seconds)
    print(
        f"Scaled to its {files} forward files: {total:.0f} CPU s, {total / cost.cpu:.0f} times ours"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cuda", action="append", default=[])
    parser.add_argument("--out", type=Path, help="keep each row's wheel here")
    parser.add_argument("--peer", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        os.environ.pop("CCACHE_REMOTE_STORAGE", None)
        os.environ.pop("TORCH_CUDA_ARCH_LIST", None)
        if arguments.peer:
            against_peer(arguments.peer, (arguments.cuda or ["13.0"])[0], scratch)
        else:
            matrix(arguments.cuda, scratch, (arguments.out or scratch).absolute())
