"""Compiling variants with CMake and ninja, for a wheel or for the simulator.

Each run has a fresh build folder, so there is no stale CMake cache and two builds never meet.
ccache is what makes the next run fast. The folder lies in the cache, beside the toolchains, so
that every path is the same relative one on every machine and a shared ccache hits.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llmkern.build import build_folder, workspace
from llmkern.build.inspection import read_manifest
from llmkern.build.tracking import Tracker
from llmkern.build.watch import Watch
from llmkern.project.project import Project
from llmkern.runtime import inputs, sources
from llmkern.runtime.machine import ARM, is_cross_built
from llmkern.runtime.manifest import Manifest, Variant
from llmkern.toolchain import display, jobs
from llmkern.toolchain.process import open_log
from llmkern.toolchain.tools import Toolchain, ccache_counts

MODULE_FOLDER = Path(__file__).with_name("cmake")


@dataclass(frozen=True)
class Compiled:
    manifests: list[Manifest]
    messages: str  # The compilers' warnings and notes.
    cache_hits: int
    cache_misses: int
    inputs: inputs.States


def compile_variants(
    project: Project,
    variants: Sequence[Variant],
    toolchain: Toolchain,
    out: Path,
    watch: Watch,
    *,
    job_count: int | None = None,
    stand_in: Path | None = None,
    keep_in: Path | None = None,
) -> Compiled:
    """Put each variant's library and manifest into `out`. All are of the toolchain's CUDA.

    The result is good only if nothing in `watch`, which gets all that is read, has changed.
    """
    families = [project.matrix.kernels[name] for variant in variants for name in variant.kernels]
    job_count = job_count or jobs.fitting(max(family.memory_gb for family in families))
    watch.add(project.pattern_folders)
    digest = sources.digest(project.root, project.other_folders)
    with build_folder.fresh(project, toolchain, keep_in) as folder, open_log() as log:
        workspace.lay_out(folder, project, variants, toolchain, stand_in)
        tracker = Tracker(folder, project, toolchain, watch)
        (stats_log := folder / "ccache.log").touch()
        env = toolchain.environment() | {"CCACHE_STATSLOG": str(stats_log)}
        log.run("Configuring", configure_command(project, toolchain, folder), cwd=folder, env=env)
        tracker.before_compiling()

        def run_ninja(count: int) -> str:
            with display.progress(f"Compiling with CUDA {toolchain.cuda}", "steps") as advance:
                command = [str(toolchain.ninja), f"-j{count}", "-d", "keepdepfile"]
                return log.run("Compiling", command, cwd=folder, env=env, advance=advance)

        messages = jobs.run_with_retries(run_ninja, job_count, log)
        read = tracker.after_compiling()

        manifests = []
        for variant in variants:
            library = Path(shutil.copy(folder / "variants" / f"{variant.name}.so", out))
            manifests.append(read_manifest(project, variant, library, digest))
            manifests[-1].write()
        hits, misses = ccache_counts(stats_log)
    return Compiled(manifests, messages, hits, misses, read)


def _has_own_cmake_file(project: Project) -> bool:
    """An adopted repository may have one for another purpose."""
    file = project.root / "CMakeLists.txt"
    return file.is_file() and b"llmkern" in file.read_bytes().lower()


def configure_command(project: Project, toolchain: Toolchain, folder: Path) -> list[str | Path]:
    launcher = f"/bin/sh;{MODULE_FOLDER / 'launch.sh'};{toolchain.ccache}"
    is_cross = is_cross_built(toolchain.platform)
    settings = {
        "llmkern_DIR": MODULE_FOLDER,
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
        "CMAKE_MAKE_PROGRAM": toolchain.ninja,
        "CMAKE_C_COMPILER": toolchain.cc,
        "CMAKE_CXX_COMPILER": toolchain.cxx,
        "CMAKE_CUDA_COMPILER": toolchain.nvcc,
        "CMAKE_CUDA_HOST_COMPILER": toolchain.cxx,
        "CMAKE_CUDA_ARCHITECTURES": "OFF",
        **({"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": ARM} if is_cross else {}),
        **{
            f"CMAKE_{name}_COMPILER_LAUNCHER": launcher if toolchain.ccache else ""
            for name in ("C", "CXX", "CUDA")
        },
    }
    defines = (f"-D{name}={value}" for name, value in settings.items())
    return [
        toolchain.cmake,
        "-S",
        project.root if _has_own_cmake_file(project) else MODULE_FOLDER,
        "-B",
        folder,
        "-GNinja",
        "--no-warn-unused-cli",
        *defines,
    ]
