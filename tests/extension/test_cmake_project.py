"""A CMake project without torch, really built."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from llmkern.audit.report import audit
from llmkern.ship.wheelfile import WheelFile
from support import run, run_llmkern
from support.machines import c_library

PROJECT = Path(__file__).with_name("projects") / "cmake_ext"
FOR = "--cuda", "12.9", "--arch", "sm75", "--python", "3.11"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    options = "-C", "cmake.define.WITH_CUDA=ON", "--out", tmp_path_factory.mktemp("dist"), "--json"
    (built,) = json.loads(run_llmkern("build", PROJECT, *FOR, *options).stdout)
    return Path(built["wheel"])


def test_native_means_the_gpu_asked_for(wheel):
    assert wheel.name == "cmake_ext-0.3+cu129.sm75-cp311-cp311-manylinux_2_28_x86_64.whl"
    report = audit(wheel)
    assert {str(target) for found in report.libraries for target in found.report.sass} == {"sm_75"}
    assert {finding.severity for finding in report.findings} <= {"note"}


def test_new_cxx_and_openmp_work_on_the_systems_own_runtime(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    code = "import ctypes; ctypes.CDLL('cmake_ext/libhost.so').report()"
    loaded = run(
        sys.executable, "-c", f"{code}; print(open('/proc/self/maps').read())", cwd=tmp_path
    )
    assert loaded.stdout.startswith("caught .c 10\n")
    assert "cmake_ext.libs/libgomp.so.1" in loaded.stdout


def test_it_requires_the_libraries_that_no_torch_brings(wheel):
    assert list(map(str, WheelFile.read(wheel).requirements)) == ["nvidia-cublas-cu12"]
    (device,) = (found for found in audit(wheel).libraries if "device" in found.path)
    assert device.report.linkage.rpath == ("$ORIGIN/../nvidia/cublas/lib",)


def test_an_index_and_an_image_take_it(wheel, tmp_path):
    run_llmkern("index", tmp_path / "site", wheel)
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--python-version", "3.11"
    index = (tmp_path / "site/cu129.sm75").as_uri()
    run(*pip, "--target", tmp_path / "lib", "--index-url", index, "cmake-ext==0.3+cu129.sm75")
    assert (tmp_path / "lib/cmake_ext/libdevice.so").exists()

    command = run_llmkern("image", "--wheel", wheel, "--context", tmp_path / "context").stdout
    for option in "--target=extension", "BASE=python:3.11-slim", "cmake-ext:cu129.sm75-runtime":
        assert option in command
    assert [file.name for file in (tmp_path / "context/wheels").iterdir()] == [wheel.name]


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("", "left its CUDA out"), ("-DLIBRARIES=cudnn", "needs libcudnn, which is neither")],
)
def test_a_wheel_that_would_not_work_is_not_written(tmp_path, arguments, cause):
    failed = run_llmkern("build", PROJECT, *FOR, "--out", tmp_path, status=1, CMAKE_ARGS=arguments)
    assert cause in failed.stderr
    assert ("Its build files know WITH_CUDA." in failed.stderr) == (not arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.full
def test_cmake_finds_the_torch_asked_for(tmp_path):
    options = "--torch", "2.8", "-C", "cmake.define.WITH_TORCH=ON", "--out", tmp_path
    run_llmkern("build", PROJECT, *FOR, *options)
    (wheel,) = tmp_path.iterdir()
    assert list(map(str, WheelFile.read(wheel).requirements)) == ["torch==2.8.*"]
    (stream,) = (found.report for found in audit(wheel).libraries if "stream" in found.path)
    assert list(map(str, stream.sass)) == ["sm_75"]
    assert "libc10_cuda.so" in stream.needed
    assert "$ORIGIN/../torch/lib" in stream.linkage.rpath


@pytest.mark.full
def test_a_library_that_the_user_supplies_is_linked_and_bundled(tmp_path):
    c_library(tmp_path / "lib/libextra.so", "int extra(void) { return 1; }")
    options = "-C", "cmake.define.WITH_CUDA=ON", "-C", "cmake.define.LIBRARIES=extra"
    supplied = "--env", f"LIBRARY_PATH={tmp_path / 'lib'}"
    run_llmkern("build", PROJECT, *FOR, *options, *supplied, "--out", tmp_path / "dist")
    zipfile.ZipFile(*tmp_path.glob("dist/*")).extractall(tmp_path / "site")
    shutil.rmtree(tmp_path / "lib")
    code = "import ctypes; print(ctypes.CDLL('cmake_ext/libhost.so').extra())"
    assert run(sys.executable, "-c", code, cwd=tmp_path / "site").stdout == "1\n"


@pytest.mark.full
def test_the_projects_own_ccache_gives_no_object_for_another_gpu(wheel, tmp_path):
    options = "--cuda", "12.9", "--arch", "sm90", "--python", "3.11", "--out", tmp_path
    run_llmkern("build", PROJECT, *options, CMAKE_ARGS="-DWITH_CUDA=ON")
    libraries = audit(*tmp_path.iterdir()).libraries
    assert {str(target) for found in libraries for target in found.report.sass} == {"sm_90"}
