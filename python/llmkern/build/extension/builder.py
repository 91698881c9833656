"""The builder of projects that have their own backend, such as setuptools or scikit-build-core."""

from __future__ import annotations

import os
import shlex
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from llmkern.audit.findings import some
from llmkern.build import install
from llmkern.build.builder import Options, system_toolchain
from llmkern.build.extension import journal, quirks
from llmkern.build.extension.backend import Backend
from llmkern.build.extension.finish import finish
from llmkern.build.extension.planning import Build, Planner
from llmkern.build.extension.quirks import Quirk
from llmkern.build.extension.recipe import Recipe
from llmkern.build.extension.repair import Repairer
from llmkern.build.extension.torches import Environment
from llmkern.build.extension.workspace import Workspace
from llmkern.project.identifier import BuildId
from llmkern.project.request import Request
from llmkern.runtime.errors import BuildError, RequestError
from llmkern.runtime.machine import host_cpu, probe
from llmkern.toolchain import additions, cache, display, jobs, locked
from llmkern.toolchain.process import open_log
from llmkern.toolchain.tools import Toolchain, ccache_counts


@dataclass(frozen=True)
class ExtensionBuilder:
    recipe: Recipe
    options: Options
    planned: Mapping[BuildId, Build]
    quirks: Sequence[Quirk]
    notes: Sequence[str]
    system: Toolchain | None

    @classmethod
    def plan(cls, root: Path, request: Request, options: Options) -> ExtensionBuilder:
        recipe = Recipe.read(root)
        jobs.requested(options.jobs)
        _refuse_what_is_for_matrix_files(recipe, request, options)
        request = request.or_environment(any_gpu=True)
        # The wheel is for this machine's driver only if it is for this machine's GPUs.
        driver = probe().driver if options.install or not request.targets else None
        request = replace(
            request, targets=request.targets or Request.for_this_machine(any_gpu=True).targets
        )
        found = list(quirks.applying(recipe.name, recipe.build_files, request.targets))
        oldest = max((quirk.oldest_sm for quirk in found), default=0)
        if too_old := [target for target in request.targets if target.sm < oldest]:
            raise RequestError(
                f"{recipe} has no code for sm{too_old[0].sm}.",
                fix=f"Give an --arch of sm{oldest} or newer.",
            )
        system = system_toolchain(request, options)
        environment = Environment.of(install.users_python() or Path(sys.executable))
        planner = Planner(
            recipe,
            request,
            environment,
            cudas=[system.cuda] if system else additions.cudas(),
            pythons=["{}.{}".format(*sys.version_info)] if system else additions.pythons(),
            driver=driver if driver and not driver.init_error else None,
            torch_index=options.torch_index,
        )
        builds, left_out = planner.plan()
        if options.install and len(builds) == 1:
            _require_fit(builds[0], environment)
        told = (str(q) for q in found if not set(q.variables) & set(options.variables))
        notes = [*request.notes, *left_out, *filter(None, told)]
        return cls(recipe, options, {build.id: build for build in builds}, found, notes, system)

    @property
    def builds(self) -> list[BuildId]:
        return list(self.planned)

    def announce(self) -> None:
        is_fetched = self.recipe.root.is_relative_to(cache.root())
        place = "" if is_fetched else f" from {self.recipe.root}"
        display.say(f"Building {self.recipe}{place}", style="bold")
        display.say(self.listing())

    def listing(self) -> str:
        width = max(len(str(name)) for name in self.planned)
        rows = (f"{name!s:<{width}}  {_made_with(build)}" for name, build in self.planned.items())
        return "\n".join([*rows, *self.notes])

    def to_json(self) -> list[dict[str, object]]:
        return [
            {
                "label": str(name),
                "python": build.python,
                "torch": build.torch and build.torch.version.public,
                "cuda": str(build.cuda),
                "arch": ",".join(map(str, build.targets)),
            }
            for name, build in self.planned.items()
        ]

    @contextmanager
    def prepared(self, build: Build) -> Iterator[Backend]:
        """The project's backend, with all that it needs, in a workspace that lasts meanwhile."""
        toolchain = self.system or locked.install(additions.with_libraries(build.cuda))
        python = Path(sys.executable) if self.system else additions.install_python(build.python)
        if build.torch:
            build.torch.install()
        scratch = tempfile.TemporaryDirectory(prefix="llmkern-", dir=cache.folder("builds"))
        with scratch as work, open_log() as log:
            space = Workspace.lay_out(Path(work), self.recipe, build, toolchain, python)
            backend = Backend(self.recipe, space, self.quirks, self.options, log, python)
            backend.prepare()
            yield backend

    def build(self, builds: Sequence[BuildId], folder: Path) -> Path:
        (build,) = (self.planned[name] for name in builds)
        with self.prepared(build) as backend:
            space = backend.space
            wheel = backend.build_wheel(folder)
            supplied = self.options.variables.get("LIBRARY_PATH", "").split(os.pathsep)
            search = [Path(place) for place in supplied if place]
            patchelf = backend.python.with_name("patchelf")
            repairer = Repairer(build, space.toolchain, patchelf, search)
            wheel = finish(wheel, self.recipe, build, repairer)
            steps = journal.read(space.journal)
            if not any(step.tool == "nvcc" for step in steps):
                raise BuildError(
                    f"{self.recipe} compiled no CUDA, so its wheel holds code from elsewhere.",
                    fix="Delete what earlier builds left in its folder, or pass the setting that "
                    "makes it build from source, with --env.",
                )
            for line in _report(steps, space):
                display.say(line)
        return wheel


def _refuse_what_is_for_matrix_files(recipe: Recipe, request: Request, options: Options) -> None:
    if sys.platform != "linux":
        raise RequestError("CUDA projects are built on Linux only.", fix="Use WSL or a container.")
    if request.every_row or options.bundle or options.cutlass:
        raise RequestError(
            f"--all, --bundle and --cutlass need a build_matrix.toml, and {recipe} has none.",
            fix="List what you want instead, like `--torch 2.8,2.9 --arch sm80,sm90`.",
        )
    if options.toolchain.lower() == "locked" and not additions.cudas():
        raise RequestError(
            f"There is no locked toolchain for {host_cpu()}.", fix="Add `--toolchain system`."
        )


def _require_fit(build: Build, environment: Environment) -> None:
    """Raise unless the wheel would load in the environment that it is to be installed into."""
    needed, own = build.torch, environment.torch
    if build.python != environment.python:
        raise RequestError(
            f"A wheel for Python {build.python} cannot be installed into Python "
            f"{environment.python}.",
            fix="Leave out --python or --install.",
        )
    if needed and not (own and own.cuda):
        raise RequestError(
            f"The wheel needs a CUDA build of torch, and this environment has {own or 'no torch'}.",
            fix=f"Install it first, like `pip install --force-reinstall "
            f"{shlex.quote(f'torch=={needed.release}.*')}`, or leave out --install.",
        )
    if (
        needed
        and own
        and own.cuda
        and (needed.release, build.cuda.major) != (own.release, own.cuda.major)
    ):
        raise RequestError(
            f"A wheel for {needed} would not load beside this environment's {own}.",
            fix="Leave out --torch and --cuda, or leave out --install.",
        )


def _made_with(build: Build) -> str:
    tools = f"Python {build.python}, nvcc {build.cuda}"
    if not (torch := build.torch):
        return tools
    origin = "this environment's" if torch.is_the_users else "to fetch" if torch.wheel else "cached"
    return f"{tools}, {torch} ({origin})"


def _report(steps: Sequence[journal.Step], space: Workspace) -> Iterator[str]:
    concerned = defaultdict(set)
    for step in steps:
        for report in step.reports if step.source else ():
            concerned[report].add(Path(step.source).name)
    for report, files in sorted(concerned.items()):
        yield f"{report}: {some(sorted(files))}"
    hits, misses = ccache_counts(space.ccache_log)
    if hits or misses:
        yield f"ccache had {hits} of {hits + misses} objects"
