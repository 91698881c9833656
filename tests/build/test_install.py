"""The README's first command, and llmkern's ways of being installed, with real environments."""

import re
import sys
import zipfile
from fnmatch import fnmatch
from pathlib import Path

import pytest

from llmkern.project.project import Project
from support import REPOSITORY, run, snapshot

pytestmark = pytest.mark.full

BUILD = "build", "--cuda", "12.2", "--arch", "sm80"
ALONE = {"PYTHONPATH": ""}


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def build_in_an_empty_folder(requirement, folder):
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", requirement, **ALONE)
    (folder / "empty").mkdir()
    run(folder / "venv/bin/llmkern", *BUILD, cwd=folder / "empty", **ALONE)
    (wheel,) = folder.glob("empty/dist/*")
    return wheel


def test_the_readmes_command_gives_a_wheel_that_every_install_can_build_again(tmp_path):
    checkout = snapshot(tmp_path / "checkout")
    command = re.search(r"```sh\n(python3 .*)\n", (checkout / "README.md").read_text())[1]
    run("bash", "-ec", command, cwd=checkout, **ALONE)
    (wheel,) = checkout.glob("dist/*")
    assert fnmatch(wheel.name, "llmkern-*+cu122.sm80-py3-none-manylinux_*.whl")
    installed = run(checkout / ".venv/bin/pip", "freeze", **ALONE).stdout
    assert "torch" not in installed
    assert "rattler" not in installed

    library = zipfile.ZipFile(wheel).extract("llmkern/_C/cu122-sm80.so", tmp_path)
    project = Project.at(REPOSITORY)
    tools = project.toolchain(min(project.matrix.rows)).nvcc.parent
    sass = run(Path(tools, "cuobjdump"), "-sass", library, PATH=tools).stdout
    assert set(re.findall(r"arch = (\w+)", sass)) == {"sm_80"}
    assert "HMMA.16816.F32.BF16" in sass

    for name, requirement in {"wheel": wheel, "git": f"git+{checkout.as_uri()}"}.items():
        assert contents(build_in_an_empty_folder(requirement, tmp_path / name)) == contents(wheel)
