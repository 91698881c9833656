"""Fixtures for a machine with a fake driver and a real install of the sample project."""

import os
import shutil
import zipfile
from functools import cache
from pathlib import Path

import pytest

import llmkern
from llmkern.runtime.targets import CudaVersion
from llmkern.toolchain import locked, locks
from support import build_sample, run

A100, T4 = "80 NVIDIA A100-SXM4-80GB", "75 Tesla T4"
H100, B200, RTX_5090 = "90 NVIDIA H100", "100 NVIDIA B200", "120 NVIDIA GeForce RTX 5090"


@cache
def tools():
    return locked.install(locks.find(CudaVersion(12, 9)))


# Each test folder imports these fixtures, and so has its own. The cache makes them share the work.
@cache
def _sample_wheel(base):
    return build_sample(base / "sample-wheel", "--cuda", "12.9", "--arch", "sm80,sm90,sm120")


@cache
def _fake_libcuda(base):
    library = base / "fake-libcuda.so"
    source = Path(__file__).with_name("fake_libcuda.c")
    run(tools().cc, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library)
    return library


@pytest.fixture(scope="session")
def sample_wheel(tmp_path_factory):
    """The sample project, compiled by CUDA 12.9 for sm80, sm90 and sm120."""
    return _sample_wheel(tmp_path_factory.getbasetemp())


@pytest.fixture
def site(sample_wheel, tmp_path, monkeypatch):
    """A folder with that wheel installed, on the path of the processes that the test starts."""
    folder = tmp_path / "site-packages"
    with zipfile.ZipFile(sample_wheel) as wheel:
        wheel.extractall(folder)
    path = [str(folder), str(Path(llmkern.__file__).parents[1])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(path))
    return folder


@pytest.fixture
def driver(tmp_path_factory, tmp_path, monkeypatch):
    """Call it to give a driver to the processes that the test starts. Returns its library."""

    def install(*gpus, cuda=12080, version="570.153.02", init=0, folder="lib"):
        library = tmp_path / folder / "libcuda.so.1"
        library.parent.mkdir(parents=True)
        library.symlink_to(
            shutil.copy(
                _fake_libcuda(tmp_path_factory.getbasetemp()),
                library.with_name(f"libcuda.so.{version}"),
            )
        )
        monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
        monkeypatch.setenv("FAKE_GPUS", ";".join(gpus))
        monkeypatch.setenv("FAKE_CUDA", str(cuda))
        monkeypatch.setenv("FAKE_INIT", str(init))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        return library

    return install


def c_library(path, source, *options):
    """Compile C into the shared library `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".c").write_text(source)
    run(tools().cc, "-shared", "-fPIC", path.with_suffix(".c"), "-o", path, *options)
    return path
