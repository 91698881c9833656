"""What building someone else's project costs, beside plain `pip wheel` with the same compilers.

    python benchmarks/extension_cost.py [causal-conv1d==1.7.0] [--torch 2.8] [--arch sm80]

Plain `pip wheel` is timed once, and multiplied for three Pythons. Downloads come before the clock.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from cost import Cost

from llmkern.build.builder import Options
from llmkern.build.extension import requirements
from llmkern.build.extension.builder import ExtensionBuilder
from llmkern.build.extension.workspace import Workspace
from llmkern.build.source import fetch
from llmkern.project.request import Request
from llmkern.toolchain import additions, locked

PYTHONS = "3.11", "3.12", "3.13"
ONE_SM, THREE_PYTHONS, REBUILD_SECONDS = 0.25, 0.40, 10


def plain(builder: ExtensionBuilder, folder: Path) -> tuple[Cost, str]:
    """The cost of `pip wheel` with no launcher and no ccache, and the targets that it built."""
    recipe, build = builder.recipe, next(iter(builder.planned.values()))
    tools = locked.install(additions.with_libraries(build.cuda))
    bare = additions.install_python(build.python)
    python = requirements.environment(bare, [*recipe.build_requires, "pip"], build.torch)
    space = Workspace.lay_out(folder, recipe, build, tools, bare)
    (space.cuda_home / "bin/nvcc").write_text(f'#!/bin/sh\nexec "{tools.nvcc}" "$@"\n')
    env = space.variables(recipe, python) | {"CC": str(tools.cc), "CXX": str(tools.cxx)}
    env = {name: value for name, value in env.items() if name not in ("CFLAGS", "CXXFLAGS")}
    cost = Cost()
    pip = python, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder
    cost.run(*pip, space.source, env=env, check=True)
    audit = sys.executable, "-m", "llmkern", "audit", "--json", *folder.glob("*.whl")
    libraries = json.loads(Cost().run(*audit))["libraries"]
    return cost, ",".join(sorted({target for found in libraries for target in found["sass"]}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="causal-conv1d==1.7.0")
    parser.add_argument("--torch", default="2.8")
    parser.add_argument("--arch", default="sm80")
    args = parser.parse_args()
    request = Request.parse(arch=[args.arch], torch=[args.torch], python=PYTHONS, any_gpu=True)
    builder = ExtensionBuilder.plan(fetch(args.source), request, Options())
    for build in builder.planned.values():
        additions.install_python(build.python)
        if build.torch:
            build.torch.install()

    with tempfile.TemporaryDirectory() as scratch:

        def ours(arch: str, pythons: str, objects: str) -> Cost:
            cost = Cost()
            options = "--torch", args.torch, "--arch", arch, "--python", pythons, "--out", scratch
            env = os.environ | {"CCACHE_DIR": f"{scratch}/{objects}"}
            cost.run(
                sys.executable, "-m", "llmkern", "build", args.source, *options, env=env, check=True
            )
            return cost

        (folder := Path(scratch, "plain")).mkdir()
        baseline, targets = plain(builder, folder)
        one, again = (ours(args.arch, PYTHONS[0], "one") for _ in range(2))
        three = ours(targets, ",".join(PYTHONS), "three")

    print(f"pip wheel, {targets}: {baseline.cpu_seconds:.0f} CPU s")
    for what, cost, times, target in (
        (args.arch, one, 1, ONE_SM),
        ("The same targets for three Pythons", three, 3, THREE_PYTHONS),
    ):
        share = cost.cpu_seconds / (times * baseline.cpu_seconds)
        print(f"{what}: {cost.cpu_seconds:.0f} CPU s, {share:.0%} (target: {target:.0%})")
    print(f"Again: {again} (target: {REBUILD_SECONDS} s)")


if __name__ == "__main__":
    main()
