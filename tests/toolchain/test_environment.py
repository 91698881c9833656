import subprocess

from llmkern.runtime.targets import CudaVersion
from llmkern.toolchain import locked, locks


def test_a_toolchain_compiles_with_no_project_whatever_the_shell_sets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", "--no-such-flag")
    monkeypatch.setenv("CXX", "/no/such/compiler")
    (tmp_path / "kernel.cu").write_text("__global__ void fill(int* x) { *x = 1; }\n")
    env = locked.install(locks.find(CudaVersion(12, 9))).environment()
    subprocess.run('nvcc -ccbin "$CXX" -arch=sm_80 -ptx kernel.cu', shell=True, env=env, check=True)
    assert "release 12.9" in (tmp_path / "kernel.ptx").read_text()
