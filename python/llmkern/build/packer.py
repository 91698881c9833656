"""Packing a project's Python and its compiled variants into a wheel, with scikit-build-core."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from packaging.version import Version
from pyproject_hooks import BuildBackendHookCaller

from llmkern.build.builder import Settings
from llmkern.project import plan
from llmkern.project.identifier import labelled
from llmkern.project.project import Project
from llmkern.runtime import manifest, sources
from llmkern.runtime.errors import BuildError
from llmkern.runtime.machine import host_cpu
from llmkern.toolchain.process import Log, open_log

OLDEST_MANYLINUX = Version("2.17")


class Packer:
    """One wheel of a project. `label` opens the local part of its version."""

    def __init__(self, project: Project, tree: Path, label: str, settings: Settings, log: Log):
        self._project, self._log = project, log
        self._hooks = BuildBackendHookCaller(str(tree), "scikit_build_core.build", runner=self._run)
        self._settings = {"wheel.cmake": "false", "wheel.reproducible": "true", **settings}
        self._version = ""
        base = metadata.version(project.package) if tree != project.root else self._read_version()
        self._version = labelled(base, label)

    def write_metadata(self, out: Path) -> str:
        return self._hooks.prepare_metadata_for_build_wheel(str(out), self._settings)

    def pack(self, variants: Sequence[manifest.Manifest], out: Path, *, editable: bool) -> Path:
        # It also makes scikit-build-core put the variants' folder on an editable install's path,
        # which it does only for a folder that holds a file with a name like a module's.
        buildable = out / manifest.BUILDABLE_FILE
        manifest.write_buildable(buildable, plan.buildable(self._project.matrix))
        settings = dict(self._settings)
        settings[f"wheel.force-include.{buildable}"] = (
            f"{self._project.package}/_C/{buildable.name}"
        )
        if variants:
            glibc = max(OLDEST_MANYLINUX, *(Version(built.binary.glibc) for built in variants))
            tag = f"py3-none-manylinux_{glibc.major}_{glibc.minor}_{host_cpu()}"
            folder = variants[0].library.parent
            settings |= {
                "wheel.tags": tag,
                "wheel.platlib": "true",
                f"wheel.force-include.{folder}": f"{self._project.package}/_C",
            }
        hook = self._hooks.build_editable if editable else self._hooks.build_wheel
        wheel = out / hook(str(out), settings)
        if f"-{self._version}-" not in wheel.name:
            raise BuildError(
                f"The wheel should have version {self._version}, but is named {wheel.name}.",
                fix="Let setuptools-scm supply the version in pyproject.toml, as llmkern's does.",
            )
        return wheel

    def _read_version(self) -> str:
        with tempfile.TemporaryDirectory() as temporary:
            info = Path(temporary, self.write_metadata(Path(temporary)))
            return metadata.Distribution.at(info).version

    def _run(
        self,
        cmd: Sequence[str],
        cwd: str | None = None,
        extra_environ: Mapping[str, str] | None = None,
    ) -> None:
        # Under pip these say where our own backend is, and the inner hook must not look there.
        env = {k: v for k, v in os.environ.items() if not k.startswith("_PYPROJECT_HOOKS")}
        env |= extra_environ or {}
        if self._version:
            env["SETUPTOOLS_SCM_PRETEND_VERSION"] = self._version
        self._log.run("Packing the wheel", cmd, cwd=cwd, env=env)


@contextmanager
def packer(project: Project, label: str, settings: Settings) -> Iterator[Packer]:
    with _source_tree(project) as tree, open_log() as log:
        yield Packer(project, tree, label, settings, log)


@contextmanager
def _source_tree(project: Project) -> Iterator[Path]:
    """An install carries its sources but for the Python, which is the install itself."""
    if project.root.name != sources.CARRIED_FOLDER:
        yield project.root
        return
    built = shutil.ignore_patterns(
        sources.CARRIED_FOLDER,
        "__pycache__",
        "*.so",
        f"*{manifest.SUFFIX}",
        manifest.BUILDABLE_FILE,
    )
    with tempfile.TemporaryDirectory(prefix="llmkern-") as temporary:
        tree = shutil.copytree(project.root, Path(temporary, project.package))
        tree.chmod(0o700)  # The copy of a read-only install is read-only.
        shutil.copytree(project.root.parent, tree / "python" / project.package, ignore=built)
        yield tree
