"""Which targets a file is compiled for, whatever its project hard-codes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmkern.build.extension import quirks
from llmkern.build.extension.inside import gencode, launcher
from llmkern.runtime.targets import Target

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
    assert told("odd", "") == ({}, [])
