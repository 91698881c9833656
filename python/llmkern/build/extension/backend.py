"""Running the project's own build backend, through the hooks that pip would call."""

import json
import shlex
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from pyproject_hooks import BackendUnavailable, BuildBackendHookCaller, BuildBackendWarning

from llmkern.build.builder import Options
from llmkern.build.extension import faults, journal, requirements, verify
from llmkern.build.extension.quirks import Quirk
from llmkern.build.extension.recipe import Recipe
from llmkern.build.extension.workspace import Workspace
from llmkern.runtime.errors import BuildError
from llmkern.toolchain import diagnostics, display, jobs
from llmkern.toolchain.process import Log, ToolFailure

_MEMORY_GB = 3  # That nvcc takes for a file with torch's headers.
_JOB_VARIABLES = "LLMKERN_JOBS", "MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"


@dataclass
class Backend:
    recipe: Recipe
    space: Workspace
    quirks: Sequence[Quirk]
    options: Options
    log: Log
    python: Path  # At first the bare one, and after `prepare` that of the build's environment.
    sources: Sequence[str] = ()  # To be compiled, if that is known.

    def prepare(self) -> None:
        """Install the build's requirements, and refuse what could not be built."""
        recipe, torch, bare = self.recipe, self.space.build.torch, self.python
        required = [*(recipe.build_requires or ["setuptools", "wheel"]), *self.options.requires]
        required += (need for quirk in self.quirks for need in quirk.requires)
        self.python = self.space.adopt(requirements.environment(bare, required, torch))
        try:
            hooks = self._hooks(f"Reading {recipe}", self._variables())
            asked = hooks.get_requires_for_build_wheel(self.options.settings)
        except BackendUnavailable as error:
            raise BuildError(
                f"The backend of {recipe}, {recipe.backend}, cannot be imported: {error}",
                fix="Give the build the package that has it, with --with.",
            ) from None
        if set(asked) - set(required):
            required += asked
            self.python = self.space.adopt(requirements.environment(bare, required, torch))
        if self.space.survey.exists():
            self._check(**json.loads(self.space.survey.read_bytes()))

    def _check(
        self, extensions: list[dict[str, list[str]]], requires: list[str], is_plain: bool
    ) -> None:
        """Go through what setup.py said that it would compile."""
        if torch := self.space.build.torch:
            verify.accepts(requires, torch)
        stated = [faults.Extension(**fields) for fields in extensions]
        faults.check_targets(stated, self.space.build.targets, self.recipe)
        if not is_plain:
            return
        env = self._variables()
        for extension in stated:
            faults.check_sources(extension, self.recipe, self.space, env.get("CPATH", ""))
        for extension in {(*e.libraries, *e.library_dirs): e for e in stated}.values():
            faults.check_libraries(extension, self.recipe, self.space, env)
        self.sources = [source for extension in stated for source in extension.sources]

    def build_wheel(self, out: Path) -> Path:
        memory = max([_MEMORY_GB, *(quirk.memory_gb for quirk in self.quirks)])
        asked = jobs.requested(self.options.jobs)
        count, room = asked or jobs.fitting(memory), asked or jobs.in_memory(memory)
        return out / jobs.run_with_retries(
            lambda n: self._compile(out, n, room if n == count else n), count, self.log
        )

    def _compile(self, out: Path, job_count: int, room: int) -> str:
        """`room` is for compilers at once. What the files leave of it goes to their targets."""
        env = self._variables() | dict.fromkeys(_JOB_VARIABLES, str(job_count))
        files = min(job_count, sum(name.endswith(".cu") for name in self.sources) or job_count)
        env["LLMKERN_NVCC_THREADS"] = str(min(job_count, max(1, room // files)))
        total = len(self.sources)
        with display.progress(
            f"Compiling {self.space.build.id}", "files" if total else "steps"
        ) as advance:
            # Without setup.py's list of files, ninja's or make's count is the best there is.
            counting = journal.watching(self.space.journal, lambda n: advance(min(n, total), total))
            with counting if total else nullcontext():
                hooks = self._hooks(f"Building {self.recipe}", env, None if total else advance)
                return hooks.build_wheel(str(out), self.options.settings)

    def _variables(self) -> dict[str, str]:
        env = self.space.variables(self.recipe, self.python)
        for quirk in self.quirks:
            env |= quirk.variables
        env |= self.options.variables
        arguments = shlex.join(argument for quirk in self.quirks for argument in quirk.cmake)
        env["CMAKE_ARGS"] = f"{arguments} {env.get('CMAKE_ARGS', '')}".strip()
        return env

    def _hooks(
        self, doing: str, env: Mapping[str, str], advance: display.Advance | None = None
    ) -> BuildBackendHookCaller:
        def run(
            cmd: Sequence[str],
            cwd: str | None = None,
            extra_environ: Mapping[str, str] | None = None,
        ) -> None:
            try:
                self.log.run(
                    doing, cmd, cwd=cwd, env={**env, **(extra_environ or {})}, advance=advance
                )
            except ToolFailure as failure:
                raise self._explained(doing, failure) from None

        # They are about the project's packaging, and for its authors.
        warnings.simplefilter("ignore", BuildBackendWarning)
        recipe = self.recipe
        return BuildBackendHookCaller(
            str(self.space.source), recipe.backend, recipe.backend_path, run, str(self.python)
        )

    def _explained(self, doing: str, failure: ToolFailure) -> ToolFailure:
        """A backend ends with its own traceback. The cause is what a compiler said before that."""
        steps = journal.read(self.space.journal)
        said = [s.failure for s in steps if s.failure and s.failure.strip() in failure.output]
        # In the form of ninja's reports, which is what `diagnostics` reads.
        cause = "".join(f"FAILED: \n\n{text}\n" for text in said) or failure.output
        shown = diagnostics.excerpt(cause).replace(f"{self.space.source}/", "")
        has_headers = (self.space.folder / "include/Python.h").exists()
        explained = ToolFailure(
            f"{doing} failed:\n\n{shown}\n\nFull log: {self.log.path}",
            fix=faults.fix_for(cause, self.recipe, has_python_headers=has_headers),
        )
        explained.output = cause
        return explained
