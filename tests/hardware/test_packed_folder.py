"""ci/gpu and the folder that it packs, in an environment that holds only torch and NumPy."""

import json
import shutil
import sys
import venv
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from support import REPOSITORY, edit, run, snapshot

PACK = sys.executable, REPOSITORY / "ci/hardware/pack.py"
PYTHON = "{}.{}".format(*sys.version_info)


def with_requirements(name):
    distribution = metadata.distribution(name)
    yield distribution
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield from with_requirements(requirement.name)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for distribution in *with_requirements("torch"), *with_requirements("numpy"):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    return folder / "bin/python"


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """With the kernels for sm90, from a checkout that is gone afterwards."""
    work = tmp_path_factory.mktemp("packed")
    checkout, folder = snapshot(work / "checkout"), work / "the folder"
    run(sys.executable, checkout / "ci/hardware/pack.py", "--pack", folder, "--python", PYTHON)
    shutil.rmtree(checkout)
    return folder


def rehearse(python, folder, out, *options, **settings):
    run(python, folder / "run", "--rehearse", "--out", out, *options, PYTHONPATH="", **settings)
    return (out / "summary.txt").read_text()


@pytest.mark.full
def test_the_folder_is_small_and_every_step_rehearses(python, packed, tmp_path):
    assert sum(path.stat().st_size for path in packed.rglob("*")) < 50_000_000
    summary = rehearse(python, packed, tmp_path, PYTEST_ADDOPTS="-k 'smoke or rotary'")
    verdicts = [line.split()[:2] for line in summary.splitlines() if not line.startswith(" ")]
    assert verdicts == [
        ["smoke", "passed"],
        ["doctor", "passed"],
        ["tests", "passed"],
        ["sanitizers", "not"],
        ["bench", "passed,"],
    ]
    assert "test_rotary.py" in (tmp_path / "tests.log").read_text()
    assert json.loads((tmp_path / "latest.json").read_text())["ok"]
    assert json.loads((tmp_path / "machine.json").read_text())


TROUBLE = """
import time, pytest, torch

@pytest.mark.parametrize("case", range(3))
def test_hang(place, case):
    time.sleep(600)

def test_fault(place):
    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize

def test_healthy(place):
    assert not torch.cuda.is_initialized()
"""


@pytest.mark.full
def test_a_hang_or_a_spoilt_context_costs_one_test_function_and_is_named(python, packed, tmp_path):
    folder = shutil.copytree(packed, tmp_path / "folder")
    (folder / "tests/kernels/test_smoke.py").write_text(TROUBLE)
    edit(folder / "run", "HANG_SECONDS = 60", "HANG_SECONDS = 3")
    summary = rehearse(python, folder, tmp_path / "out", "--steps", "Smoke", status=1)
    assert "FAILED tests/kernels/test_smoke.py::test_hang[cpu-0]" in summary
    assert "FAILED tests/kernels/test_smoke.py::test_fault[cpu]" in summary
    log = (tmp_path / "out/smoke.log").read_text()
    assert "PASSED tests/kernels/test_smoke.py::test_healthy" in log
    assert "SKIPPED [2]" in log
    assert "illegal memory access" in log


@pytest.mark.full
def test_a_step_fails_when_the_budget_runs_out(python, packed, tmp_path):
    summary = rehearse(python, packed, tmp_path, "--steps", "tests", "--budget", 1, status=1)
    assert "FAILED: ran out of time" in summary


@pytest.mark.full
def test_without_a_gpu_or_with_another_python_it_says_what_to_do(python, packed, tmp_path):
    assert "--rehearse" in run(python, packed / "run", cwd=tmp_path, status=1).stderr
    folder = shutil.copytree(packed, tmp_path / "folder")
    (folder / f"packages-python{PYTHON}.zip").rename(folder / "packages-python3.99.zip")
    assert f"--python {PYTHON}" in run(python, folder / "run", cwd=tmp_path, status=1).stderr


@pytest.mark.parametrize(
    "arguments",
    [[], ["--pack=new", "--python=three"], ["--pack=new", "--wheel=absent.whl"], ["--pack=."]],
)
def test_wrong_usage_is_refused_and_changes_nothing(arguments, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "error" in run(*PACK, *arguments, cwd=tmp_path, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("arguments", [["--steps=test"], ["--steps="], ["--budget=0"]])
def test_wrong_steps_and_budgets_are_refused(arguments, tmp_path):
    script = REPOSITORY / "ci/hardware/run.py"
    assert "error" in run(sys.executable, script, *arguments, cwd=tmp_path, status=2).stderr
