"""Compiling variants with CMake and ninja, for a wheel or for the simulator.

Each run has a fresh build folder, so there is no stale CMake cache and two builds never meet.
ccache is what makes the next run fast. The folder lies in the cache, beside the toolchains, so
that every path is the same relative one on every machine and a shared ccache hits.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llmkern.build import workspace
from llmkern.build.inspection import read_manifest
from llmkern.project.project import Project
from llmkern.runtime import sources
from llmkern.runtime.errors import BuildError
from llmkern.runtime.manifest import Manifest, Variant
from llmkern.toolchain import cache, display, jobs
from llmkern.toolchain.process import Log, ToolFailure, open_log
from llmkern.toolchain.toolchain import Toolchain

MODULE_FOLDER = Path(__file__).with_name("cmake")

# These would let the user's shell, or an active conda environment, change what is built.
_FOREIGN_VARIABLES = re.compile(
    r"(C|CPP|CXX|CUDA|LD)FLAGS|CUDA(ARCHS|CXX|HOSTCXX)|CMAKE_\w+|NVCC_\w+|NINJA_STATUS"
    r"|CPATH|C(PLUS)?_INCLUDE_PATH|LIBRARY_PATH|LD_RUN_PATH|GCC_EXEC_PREFIX|COMPILER_PATH"
)
# How nvcc, gcc, the shell and ninja report a compiler that got SIGKILL or could not allocate.
# ccache reports it as status 255 with no message.
_KILLED = re.compile(
    r"^Killed$|Killed signal|due to signal 9|\[code=137\]|out of memory|memory exhausted"
    r"|Memory allocation failure|std::bad_alloc|\[code=255\].*\n.*\n(FAILED|ninja):",
    re.M,
)


@dataclass(frozen=True)
class Compiled:
    manifests: list[Manifest]
    messages: str  # The compilers' warnings and notes.
    cache_hits: int
    cache_misses: int


def compile_variants(
    project: Project,
    variants: Sequence[Variant],
    toolchain: Toolchain,
    out: Path,
    *,
    job_count: int | None = None,
    stand_in: Path | None = None,
) -> Compiled:
    """Put each variant's library and manifest into `out`. All are of the toolchain's CUDA."""
    kernels = [project.matrix.kernels[name] for variant in variants for name in variant.kernels]
    job_count = job_count or jobs.fitting(max(kernel.memory_gb for kernel in kernels))
    # Taken first, so that a source that is edited meanwhile makes the result count as stale.
    digest = sources.digest(project.root)
    builds = cache.folder("builds")
    with tempfile.TemporaryDirectory(prefix="llmkern-", dir=builds) as temporary, open_log() as log:
        folder = Path(temporary)
        workspace.lay_out(folder, project, variants, toolchain, stand_in)
        env = _environment(toolchain, folder)
        (stats_log := Path(env["CCACHE_STATSLOG"])).touch()
        log.run("Configuring", _configure(project, toolchain, folder), cwd=folder, env=env)
        messages = _run_ninja(log, toolchain, folder, env, job_count)

        manifests = []
        for variant in variants:
            library = Path(shutil.copy(folder / "variants" / f"{variant.name}.so", out))
            manifests.append(read_manifest(project.matrix, variant, library, digest))
            manifests[-1].write()
        stats = stats_log.read_text().splitlines()
    hits = stats.count("direct_cache_hit") + stats.count("preprocessed_cache_hit")
    return Compiled(manifests, messages, hits, stats.count("cache_miss"))


def _configure(project: Project, toolchain: Toolchain, folder: Path) -> list[str | Path]:
    settings = {
        "llmkern_DIR": MODULE_FOLDER,
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_MAKE_PROGRAM": toolchain.ninja,
        "CMAKE_C_COMPILER": toolchain.cc,
        "CMAKE_CXX_COMPILER": toolchain.cxx,
        "CMAKE_CUDA_COMPILER": toolchain.nvcc,
        "CMAKE_CUDA_HOST_COMPILER": toolchain.cxx,
        "CMAKE_CUDA_ARCHITECTURES": "OFF",
        **{
            f"CMAKE_{name}_COMPILER_LAUNCHER": toolchain.ccache or ""
            for name in ("C", "CXX", "CUDA")
        },
    }
    defines = (f"-D{name}={value}" for name, value in settings.items())
    return [
        toolchain.cmake,
        "-S",
        project.root,
        "-B",
        folder,
        "-GNinja",
        "--no-warn-unused-cli",
        *defines,
    ]


def _environment(toolchain: Toolchain, folder: Path) -> dict[str, str]:
    env = {k: v for k, v in os.environ.items() if not _FOREIGN_VARIABLES.fullmatch(k)}
    env.setdefault("CCACHE_DIR", str(cache.use("objects", "llmkern-ccache")))
    env["CCACHE_BASEDIR"] = str(cache.root())
    # Otherwise ccache compares what `nvcc -E` prints, which leaves out code for the host alone.
    env["CCACHE_DEPEND"] = "1"
    env["CCACHE_STATSLOG"] = str(folder / "ccache.log")
    if toolchain.lock_digest:
        env["CCACHE_COMPILERCHECK"] = f"string:{toolchain.lock_digest}"
        env["CCACHE_IGNOREOPTIONS"] = "-ccbin=*"
        env["PATH"] = os.pathsep.join([str(toolchain.nvcc.parent), os.defpath])
        env.pop("LD_LIBRARY_PATH", None)
    return env


def _run_ninja(
    log: Log, toolchain: Toolchain, folder: Path, env: dict[str, str], job_count: int
) -> str:
    try:
        with display.progress(f"Compiling with CUDA {toolchain.cuda}", "steps") as advance:
            command = [str(toolchain.ninja), f"-j{job_count}"]
            return log.run("Compiling", command, cwd=folder, env=env, advance=advance)
    except ToolFailure as failure:
        if "No space left on device" in failure.output:
            failure.fix = f"Free some space under {cache.root()} and {tempfile.gettempdir()}."
        if not _KILLED.search(failure.output):
            raise
        if job_count == 1:
            raise BuildError(
                "A compiler was killed while running alone, most likely for lack of memory.\n"
                f"Full log: {log.path}",
                fix="Give the machine or the container more memory.",
                code="out-of-memory",
            ) from None
    job_count //= 2
    display.say(
        f"A compiler was killed, most likely for lack of memory. Going on with -j{job_count}."
    )
    return _run_ninja(log, toolchain, folder, env, job_count)
