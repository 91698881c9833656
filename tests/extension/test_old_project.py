"""A project with FindCUDA, FindPythonLibs and make, really built."""

import json
import os
import sys
import zipfile
from pathlib import Path

import pytest

from llmkern.audit.report import audit
from llmkern.runtime.targets import CudaVersion
from llmkern.toolchain import additions, locked
from support import run, run_llmkern
from support.docker import BASE, BASE_PYTHON, docker, engine  # noqa: F401

pytestmark = pytest.mark.full

PROJECT = Path(__file__).with_name("projects") / "old_ext"
HEADERS_VERSION = "import old_ext; print(old_ext.__doc__)"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    options = "--cuda", "12.9", "--arch", "sm86", "--python", BASE_PYTHON, "--json"
    done = run_llmkern("build", PROJECT, *options, "--out", tmp_path_factory.mktemp("dist"))
    return Path(json.loads(done.stdout)[0]["wheel"]), done.stderr


def test_its_wheel_is_tied_to_neither_this_processor_nor_libpython(built):
    wheel, said = built
    assert "and not for this one alone: kernel.cu, module.cpp" in said
    (library,) = audit(wheel).libraries
    assert list(map(str, library.report.sass)) == ["sm_86"]
    assert not [name for name in library.report.needed if "python" in name]


def test_makes_count_is_shown_as_progress(built):
    assert "100/100 steps" in built[1]


def test_its_image_imports_it_with_no_llmkern(built, engine):  # noqa: F811
    options = "--base", BASE, "--network", "host", "--json"
    image = json.loads(run_llmkern("image", "--wheel", built[0], *options).stdout)["image"]
    offline = "run", "--rm", "--network=none", image
    assert docker(*offline, "python", "-c", HEADERS_VERSION).startswith(f"{BASE_PYTHON}.")
    assert "llmkern" not in docker(*offline, "pip", "freeze").replace("/llmkern", "")
    assert docker(*offline, "id", "-u") == "10001\n"


def test_the_machines_own_tools_build_it(tmp_path):
    tools = locked.install(additions.with_libraries(CudaVersion(12, 9)))  # They play that part.
    machine = {
        "PATH": os.pathsep.join([os.environ["PATH"], str(tools.nvcc.parent)]),
        "CUDACXX": tools.nvcc,
        "CUDAHOSTCXX": tools.cxx,
        "LLMKERN_CACHE_DIR": tmp_path / "cache",
    }
    options = "--toolchain", "system", "--arch", "sm86", "--out", tmp_path / "dist"
    run_llmkern("build", PROJECT, *options, **machine)
    assert not (tmp_path / "cache/toolchains").exists()
    zipfile.ZipFile(*tmp_path.glob("dist/*+cu129.sm86-*")).extractall(tmp_path)
    loaded = run(sys.executable, "-c", HEADERS_VERSION, cwd=tmp_path)
    assert loaded.stdout.split() == sys.version.split()[:1]
