"""What building someone else's project costs, beside plain `pip wheel` with the same compilers.

    python benchmarks/extension_cost.py [causal-conv1d==1.7.0] [--torch 2.16] [--arch sm80]

Plain `pip wheel` is timed once, and multiplied for three Pythons. Downloads come before the clock.
For causal-conv1d, the two builds for all of its targets take over an hour and a half of CPU time.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cost import Cost

from llmkern.build.builder import Options
from llmkern.build.extension import requirements
from llmkern.build.extension.builder import ExtensionBuilder
from llmkern.build.extension.inside import gencode
from llmkern.build.extension.workspace import Workspace
from llmkern.build.source import fetch
from llmkern.project.request import Request
from llmkern.toolchain import additions, locked

PYTHONS = "3.11", "3.12", "3.13"
ONE_SM, THREE_PYTHONS, REBUILD_SECONDS = 0.25, 0.40, 10
NOTING_NVCC = r"""#!/bin/sh
printf '%s\n' "$@" >> "$NOTES"
exec "$REAL_NVCC" "$@"
"""


def plain_pip(builder: ExtensionBuilder, folder: Path) -> tuple[Cost, list[str]]:
    """`pip wheel` with no launcher and no ccache, and the targets that it compiled."""
    recipe, build = builder.recipe, next(iter(builder.planned.values()))
    tools = locked.install(additions.with_libraries(build.cuda))
    bare = additions.install_python(build.python)
    python = requirements.environment(bare, [*recipe.build_requires, "pip"], build.torch)
    folder.mkdir()
    space, notes = Workspace.lay_out(folder, recipe, build, tools, bare), folder / "notes"
    (space.cuda_home / "bin/nvcc").write_text(NOTING_NVCC)
    env = space.variables(recipe, python) | {"CC": str(tools.cc), "CXX": str(tools.cxx)}
    env = {name: value for name, value in env.items() if name not in ("CFLAGS", "CXXFLAGS")}
    env |= {"REAL_NVCC": str(tools.nvcc), "NOTES": str(notes), "MAX_JOBS": "1"}
    pip = python, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", folder
    (cost := Cost()).run(*pip, space.source, env=env, check=True)
    return cost, gencode.split(notes.read_text().splitlines())[0]


def measure(args: argparse.Namespace, scratch: Path) -> None:
    def ours(what: str, arch: str, pythons: Sequence[str], objects: str = "one") -> float:
        options = "--torch", args.torch, "--arch", arch, "--python", ",".join(pythons)
        command = sys.executable, "-m", "llmkern", "build", args.source, *options, "--out", scratch
        env = os.environ | {"CCACHE_DIR": str(scratch / objects)}
        (cost := Cost()).run(*command, env=env, check=True)
        print(f"{what}: {cost}", flush=True)
        return cost.cpu_seconds

    request = Request.parse(arch=[args.arch], torch=[args.torch], python=PYTHONS, any_gpu=True)
    builder = ExtensionBuilder.plan(fetch(args.source), request, Options())
    for build in builder.planned.values():
        with builder.prepared(build):
            pass

    plain, targets = plain_pip(builder, scratch / "plain")
    print(f"pip wheel: {plain}", flush=True)
    one = ours(args.arch, args.arch, PYTHONS[:1])
    ours(f"Again (target: {REBUILD_SECONDS} s)", args.arch, PYTHONS[:1])
    three = ours("Three Pythons", ",".join(targets), PYTHONS, "three")
    for what, seconds, wheels, target in (
        (args.arch, one, 1, ONE_SM),
        ("The same targets for three Pythons", three, 3, THREE_PYTHONS),
    ):
        share = seconds / (wheels * plain.cpu_seconds)
        print(f"{what}: {seconds:.0f} CPU s, {share:.0%} (target: {target:.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="causal-conv1d==1.7.0")
    parser.add_argument("--torch", default="2.16")
    parser.add_argument("--arch", default="sm80")
    with tempfile.TemporaryDirectory() as scratch:
        measure(parser.parse_args(), Path(scratch))


if __name__ == "__main__":
    main()
