"""What the first release made keeps working. These tests take that release from git's history."""

import json
import sys
import zipfile

import pytest

from support import REPOSITORY, build_sample, layered_python, run, run_llmkern
from support.machines import A100

pytestmark = pytest.mark.full

FIRST_RELEASE = "c4be1ff"
SM80 = "--cuda", "12.9", "--arch", "sm80"
USE = """
import torch, old
library = old.kernels._loader.library("silu_and_mul", 0)
print(old.silu_and_mul(torch.ones(2)), library.path.name, *library.ops)
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A project, its wheel and an index of that, all made by the first release."""
    folder = tmp_path_factory.mktemp("first-release")
    run("git", "archive", "--output", folder / "llmkern.zip", FIRST_RELEASE, cwd=REPOSITORY)
    python = layered_python(folder / "venv")
    run(python, "-m", "pip", "install", folder / "llmkern.zip", PYTHONPATH="")
    llmkern = python, "-m", "llmkern"
    run(*llmkern, "init", "old", cwd=folder, PYTHONPATH="")
    for command in (["build", *SM80], ["index", "site"]):
        run(*llmkern, *command, cwd=folder / "old", PYTHONPATH="")
    return folder / "old"


@pytest.mark.parametrize("rebuilt", [False, True])
def test_its_projects_wheel_loads_as_it_is_and_rebuilt(old, tmp_path, driver, rebuilt):
    (wheel,) = old.glob("dist/*")
    if rebuilt:
        wheel = build_sample(tmp_path / "dist", *SM80, project=old)
    run_llmkern("audit", wheel)
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    driver(A100)
    output = run(sys.executable, "-c", USE, cwd=tmp_path / "site").stdout
    assert output == "tensor([0.7311]) cu129-sm80.so silu_and_mul\n"


def test_its_projects_tests_pass(old):
    assert (
        "2 passed"
        in run(
            sys.executable, "-m", "pytest", "-k", "float32 and 333 and (cpu or sm80)", cwd=old
        ).stdout
    )


def test_its_index_opens_and_stays_as_it_is(old):
    page = old / "site/cu129.sm80/old/index.html"
    before = page.read_text()
    (entry,) = json.loads(run_llmkern("index", "site", "--json", cwd=old).stdout)
    assert (entry["folder"], page.read_text()) == ("cu129.sm80", before)
