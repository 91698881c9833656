"""The simulator away from a checkout's own Python package."""

import sys

import pytest

from llmkern.project.project import Project
from llmkern.runtime.targets import CudaVersion
from sim.harness import PROJECT
from support import layered_python, run, snapshot


def test_a_real_cudart_in_the_process_does_not_shadow_the_stand_in():
    """A CUDA build of torch loads cudart globally."""
    project = Project.at(PROJECT)
    nvcc = project.toolchain(CudaVersion(12, 9)).nvcc
    script = f"""
import ctypes, torch, llmkern
ctypes.CDLL({str(nvcc.parents[1] / "lib/libcudart.so.12")!r}, ctypes.RTLD_GLOBAL)
out = torch.zeros(3, dtype=torch.int32)
with llmkern.sim.device("sm80", project={str(PROJECT)!r}):
    llmkern.Shim("probes", []).call("host", "launch", out, 3, 1, 32, 4, False)
print(out.tolist())"""
    assert run(sys.executable, "-c", script).stdout == "[0, 1, 2]\n"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    options = "--no-build-isolation", "--no-deps", "--wheel-dir", folder
    run(sys.executable, "-m", "pip", "wheel", *options, snapshot(folder / "checkout"))
    (built,) = folder.glob("*.whl")
    return built


@pytest.mark.full
def test_an_installed_wheel_simulates_its_own_kernels(wheel, tmp_path):
    python = layered_python(tmp_path / "venv")
    run(python, "-m", "pip", "install", "--no-deps", wheel, PYTHONPATH="")
    script = """
import torch, llmkern
assert "site-packages" in llmkern.__file__
with llmkern.sim.device("sm80") as gpu:
    quantized, _ = llmkern.quantize(torch.tensor([[1.0, -127.0]]).half(), torch.int8)
print(quantized.tolist(), len(gpu.launches))"""
    assert run(python, "-c", script, cwd=tmp_path, PYTHONPATH="").stdout == "[[1, -127]] 1\n"
