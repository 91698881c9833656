"""The simulator and ci/gpu away from a checkout's own Python package."""

import sys

import pytest

from llmkern.project.project import Project
from llmkern.runtime.targets import CudaVersion
from sim.harness import PROJECT
from support import REPOSITORY, layered_python, run, snapshot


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


def rehearse(wheel, out, budget, **options):
    command = REPOSITORY / "ci/gpu", "--rehearse", "--budget", budget, "--out", out, wheel
    run(*command, PYTEST_ADDOPTS="-k rotary", **options)
    return dict(line.split(None, 1) for line in (out / "summary.txt").read_text().splitlines())


@pytest.mark.full
def test_a_rehearsal_of_ci_gpu_saves_each_steps_result(wheel, tmp_path):
    out = tmp_path / "the results"
    summary = rehearse(wheel, out, 1500)
    assert all(summary[step].startswith("passed") for step in ("install", "tests", "bench"))
    assert summary["sanitizer"].startswith("not run")
    assert "[cpu" in (out / "tests.xml").read_text()
    assert (out / "latest.json").stat().st_size


@pytest.mark.full
def test_ci_gpu_fails_when_its_budget_runs_out(wheel, tmp_path):
    assert "out of time" in rehearse(wheel, tmp_path, 1, status=1)["install"]


@pytest.mark.parametrize("arguments", [[], ["absent.whl"], ["--budget", "soon", __file__]])
def test_ci_gpu_refuses_wrong_usage(arguments, tmp_path):
    assert run(REPOSITORY / "ci/gpu", *arguments, cwd=tmp_path, status=2).stderr
    assert not any(tmp_path.iterdir())
