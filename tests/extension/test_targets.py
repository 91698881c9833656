"""Which targets a file is compiled for, whatever its project hard-codes."""

from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmkern.build.extension import quirks, substitutions
from llmkern.build.extension.inside import gencode, launcher
from llmkern.build.extension.torches import Torch
from llmkern.runtime.targets import CudaVersion, Target

NAMES = (
    "70",
    "75",
    "80",
    "86",
    "89",
    "90",
    "90a",
    "100",
    "100a",
    "100f",
    "103",
    "120",
    "120a",
    "121",
)


@pytest.mark.parametrize(
    ("flags", "asked", "expected", "own"),
    [
        ("-gencode arch=compute_75,code=sm_75 -gencode arch=compute_90,code=sm_90", "86", "86", ""),
        ("--generate-code=arch=compute_80,code=[compute_80,sm_80]", "80 120", "80 120", ""),
        ("-arch=native", "89", "89", ""),
        ("-arch sm_80 -code=sm_80,compute_80", "90", "90", ""),
        ("", "75", "75", ""),
        (
            "-gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90a,code=sm_90a",
            "90",
            "90a",
            "",
        ),
        ("--gpu-architecture=sm_100f", "103", "100f", ""),
        ("-arch=sm_90a", "90 120", "90a", ""),
        ("-arch=sm_90a", "120", "90a", "90a"),
        ("-arch=sm_89 -arch=sm_120", "80", "89", "89"),
    ],
)
def test_nvcc_gets_the_targets_asked_for_or_the_files_own(flags, asked, expected, own):
    given = ["-c", "a.cu", *flags.split(), "--threads", "4", "-t0", "-ccbin", "clang", "-O3"]
    rewritten = ["-ccbin=g++", "-c", "a.cu", "-O3", *gencode.flags(expected.split())]
    assert launcher.for_nvcc(given, asked.split(), "g++") == (rewritten, own)


def test_ptx_that_a_project_wants_as_a_file_keeps_its_target():
    given = ["-ptx", "-arch=compute_70", "a.cu"]
    assert launcher.for_nvcc(given, ["90"], "g++") == (["-ccbin=g++", *given], "")


@settings(derandomize=True)
@given(st.sampled_from(NAMES), st.lists(st.sampled_from(NAMES), max_size=4))
def test_what_is_chosen_for_a_gpu_runs_on_it(asked, own):
    sm = Target.parse(asked).sm
    if chosen := gencode.serving(asked, own):
        assert Target.parse(chosen).runs_on(sm)
    else:
        assert not any(Target.parse(target).runs_on(sm) for target in own)


@pytest.mark.parametrize(
    ("typed", "expected", "is_reported"),
    [
        ("-I/s/torch/include -std=c++17", "-I/s/torch/include -std=c++20", True),
        ("-I/s/torch/include --std c++14", "-I/s/torch/include --std c++20", True),
        ("-I/s/torch/include -std=gnu++1z", "-I/s/torch/include -std=gnu++20", True),
        ("-I/s/torch/include -std=c++23 -std=c11", None, False),
        ("-std=c++14 without_torch.cu", None, False),
        ("-std=c++11 without_torch.cu", "-std=c++14 without_torch.cu", True),
        ("-Xcompiler=-O2,-march=native", "-Xcompiler=-O2,-march={processor}", True),
        (
            "-mtune=native -march=znver4 -arch=native",
            "-mtune=generic -march=znver4 -arch=native",
            False,
        ),
        (
            "-I/usr/local/cuda/include -L /usr/local/cuda-11.8/lib64/",
            "-I/a\\1/include -L /a\\1/lib64",
            False,
        ),
        ("-I/my/usr/local/cuda/include /usr/local/cuda/lib64/libcudnn.so", None, False),
    ],
)
def test_flags_that_would_fail_or_not_travel_are_replaced(tmp_path, typed, expected, is_reported):
    (header := tmp_path / "torch/include/ATen/ATen.h").parent.mkdir(parents=True)
    header.write_text("#if __cplusplus < 202002L\n#error\n#endif\n")
    torch = Torch.of("__version__ = '2.16.0'", tmp_path)
    rules = list(map(asdict, substitutions.for_build(torch, CudaVersion(12, 9), Path("/a\\1"))))
    words, reports = launcher.substituted("nvcc", typed.split(), rules)
    processors = "haswell", "x86-64"
    assert words in [(expected or typed).format(processor=name).split() for name in processors]
    assert bool(reports) == is_reported


def test_quirks_follow_from_the_build_files_and_the_name():
    def told(name, text):
        found = list(quirks.applying(name, text, [Target(80), Target(90, "a")]))
        return {k: v for q in found for k, v in q.variables.items()}, [
            a for q in found for a in q.cmake
        ]

    text = 'getenv("ODD_FORCE_BUILD"); environ.get("TCNN_CUDA_ARCHITECTURES")'
    assert told("odd", text) == (
        {"ODD_FORCE_BUILD": "TRUE", "TCNN_CUDA_ARCHITECTURES": "80;90"},
        [],
    )
    assert "-DGGML_CUDA=ON" in told("llama-cpp-python", "")[1]
    assert told("natten", "NATTEN_CUDA_ARCH") == ({"NATTEN_CUDA_ARCH": "8.0;9.0"}, [])
    assert told("odd", "") == ({}, [])
