"""A setup.py project with torch's CUDAExtension, really built against a CUDA build of torch."""

import json
import os
import re
import shutil
import zipfile
from pathlib import Path
from uuid import uuid4

import pytest

from llmkern.audit.report import audit
from llmkern.ship.wheelfile import WheelFile
from llmkern.toolchain import additions, cache
from support import edit, run, run_llmkern

pytestmark = pytest.mark.full

FOR = "--torch", "2.8", "--cuda", "12.9", "--python", "3.11"


def build(project, *arguments, arch="sm86", **options):
    out = project.parent / "dist"
    return run_llmkern("build", project, *FOR, "--arch", arch, "--out", out, *arguments, **options)


def describe(project):
    """What the extension says, under the real torch with stubs for NVIDIA's libraries."""
    (wheel,) = project.parent.glob("dist/*.whl")
    zipfile.ZipFile(wheel).extractall(site := project.parent / "site")
    supplies = cache.folder("supplies")
    places = "torch-2.8.*-py3.11-*[!k]", "environment-python3.11-*/lib/*/site-packages"
    path = os.pathsep.join(map(str, [site, *(p for place in places for p in supplies.glob(place))]))
    stubs = os.pathsep.join(map(str, supplies.glob("stubs-2.8.*[!k]")))
    code = "import torch_ext; print(torch_ext.describe())"
    python = additions.install_python("3.11")
    return run(python, "-c", code, cwd=site, PYTHONPATH=path, LD_LIBRARY_PATH=stubs).stdout.strip()


def test_it_is_built_for_the_gpu_asked_for_and_loads(sample):
    files = sorted((project := sample("torch_ext")).rglob("*"))
    built = build(project, "--json")
    wheel = Path(json.loads(built.stdout)[0]["wheel"])
    assert wheel.name == "torch_ext-1.2+cu129.torch2.8.sm86-cp311-cp311-manylinux_2_28_x86_64.whl"
    assert list(map(str, WheelFile.read(wheel).requirements)) == ["packaging", "torch==2.8.*"]
    held = [(found.report.sass, found.report.ptx) for found in audit(wheel).libraries]
    assert [(str(*sass), ptx) for sass, ptx in held] == [("sm_86", ()), ("sm_90a", ())]
    assert "compiled for its sm90a: hopper.cu" in built.stderr
    assert describe(project) == "sm86, thrown in torch"
    assert sorted(project.rglob("*")) == files

    assert "ccache had 3 of 3 objects" in build(project).stderr
    words = f"raised as {uuid4()} by"  # No earlier run has left this in ccache.
    edit(project / "csrc/module.cpp", "thrown in", words)
    assert "ccache had 2 of 3 objects" in build(project).stderr
    assert describe(project) == f"sm86, {words} torch"


def test_a_header_that_newly_comes_first_is_used(sample):
    project = sample("torch_ext")
    edit(project / "csrc/scale.cu", "__global__", '#include "cuda_fp16.h"\n__global__')
    build(project)
    (project / "csrc/cuda_fp16.h").write_text("#error the new header")
    assert "csrc/cuda_fp16.h:1:2: error: #error the new header" in build(project, status=1).stderr


def test_flags_in_nvccs_variables_are_not_hidden_by_ccache(sample):
    build(project := sample("torch_ext"))
    failed = build(project, "-e", "NVCC_APPEND_FLAGS=-include 'not there.h'", status=1)
    assert "not there.h: No such file" in failed.stderr


def test_jobs_that_the_files_leave_free_compile_their_targets_side_by_side(sample, tmp_path):
    project = sample("torch_ext")
    (spy := tmp_path / "spy").write_text(
        f'#!/bin/sh\necho "$NVCC_APPEND_FLAGS" >> "{tmp_path}/flags"\nexec "$@"\n'
    )
    spy.chmod(0o755)
    edit(project / "csrc/scale.cu", "scale", f"scale_{os.urandom(4).hex()}")
    build(project, "-j5", "-e", f"CCACHE_PREFIX={spy}", arch="sm80,sm86")
    assert set((tmp_path / "flags").read_text().split()) == {"--threads=2"}  # It has two .cu files.
    assert "ccache had 3 of 3 objects" in build(project, "-j1", arch="sm80,sm86").stderr


def test_a_killed_compiler_is_retried_with_fewer_jobs(sample, tmp_path):
    project = sample("torch_ext")
    (killer := tmp_path / "killer").write_text(
        '#!/bin/sh\n[ $LLMKERN_JOBS = 1 ] && exec "$@"\nkill -9 $$\n'
    )
    killer.chmod(0o755)
    edit(project / "csrc/scale.cu", "scale", f"scale_{os.urandom(4).hex()}")
    assert "Going on with -j1" in build(project, "-j2", "-e", f"CCACHE_PREFIX={killer}").stderr


@pytest.mark.parametrize(
    ("variable", "cause"),
    [("NO_CUDA=1", "left its CUDA out"), ("MACROS=REMOVED_API", "needs c10::removed_long_ago")],
)
def test_a_wheel_that_would_not_work_is_not_written(sample, variable, cause):
    project = sample("torch_ext")
    assert cause in build(project, "--env", variable, status=1).stderr
    assert not list(project.parent.glob("dist/*"))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("gpu", "has no code for sm75. It is written for sm80, sm87, sm90, sm90a"),
        ("source", "lacks its csrc/scale.cu"),
        ("header", "needs cudnn.h"),
        ("old torch", "includes THC/THC.h, which this build's torch does not have"),
        ("library", "needs libnccl"),
    ],
)
def test_what_cannot_be_built_is_refused_before_compiling(sample, fault, cause):
    project = sample("torch_ext")
    if fault == "source":
        shutil.move(project / "csrc/scale.cu", project / "csrc/other.cu")
    if header := {"header": "cudnn.h", "old torch": "THC/THC.h"}.get(fault):
        edit(project / "csrc/module.cpp", "cublas_v2.h", header)
    libraries = "nccl" if fault == "library" else ""
    refused = build(
        project, arch="sm75" if fault == "gpu" else "sm86", status=2, LIBRARIES=libraries
    )
    assert cause in refused.stderr
    assert "Compiling" not in refused.stderr


def test_another_python_compiles_only_the_file_that_includes_its_headers(sample):
    project = sample("torch_ext")
    edit(project / "csrc/scale.cu", "scale", f"scale_{os.urandom(4).hex()}")
    edit(project / "csrc/module.cpp", "thrown", os.urandom(4).hex())
    reports = re.findall(r"ccache had (\d) of 3", build(project, "--python", "3.12").stderr)
    assert reports[1:] == ["2"]
