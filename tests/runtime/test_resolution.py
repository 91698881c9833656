"""Selection and its advice, over llmkern's own matrix."""

import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmkern.errors import KernelUnavailableError
from llmkern.project import plan
from llmkern.project.matrix import Family
from llmkern.project.project import read_matrix
from llmkern.project.request import Request
from llmkern.runtime.machine import Driver, Gpu, Machine
from llmkern.runtime.resolution import Package, resolve
from llmkern.runtime.selection import choose
from llmkern.runtime.targets import DRIVER_FLOORS, SMS, CudaVersion
from support import REPOSITORY

# llmkern's rows, with a kernel of each kind of requirement.
MATRIX = read_matrix(REPOSITORY / "build_matrix.toml")
SOURCES = {"sources": ["csrc/any.cu"]}

MATRIX = MATRIX.model_copy(
    update={
        "kernels": {
            "plain": Family(**SOURCES),
            "hopper": Family(**SOURCES, sms=[90], min_cuda="12.3"),
            "fp8": Family(**SOURCES, min_sm=89, min_cuda={"sm89": "12.4"}),
            "recent": Family(**SOURCES, min_cuda="13.0"),
        }
    }
)
BUILDABLE = plan.buildable(MATRIX)
ALL_SMS = [70, 75, *SMS, 107, 130]
DRIVERS = [CudaVersion(11, 8), *(CudaVersion(12, n) for n in (0, 2, 4, 8, 9))]
DRIVERS += [CudaVersion(13, 0), CudaVersion(13, 4), CudaVersion(14, 0)]


@cache
def built(cuda, arch):
    matrix = MATRIX.with_row_for(CudaVersion.parse(cuda))  # As for a Jetson's own nvcc.
    planned = plan.plan(matrix, Request.parse([cuda], [arch] if arch else []))
    return tuple(plan.variants_in(planned))


def machine(cuda, *sms):
    return Machine(Driver(cuda), tuple(Gpu(f"GPU {n}", sm) for n, sm in enumerate(sms)))


def outcome(variants, host, device=0, kernel="plain", buildable=BUILDABLE):
    try:
        return resolve(Package("llmkern", variants, buildable), host, device, kernel)
    except KernelUnavailableError as error:
        return error


def check_advice(variants, host, device, kernel):
    error = outcome(variants, host, device, kernel)
    if not isinstance(error, KernelUnavailableError):
        assert kernel in error.kernels
        return
    command = re.search(r"llmkern build --cuda (\S+) --arch (\S+) --install", error.fix)
    if not command:  # Then there must be none to give.
        rows = ([v for v in BUILDABLE if v.cuda == cuda] for cuda in MATRIX.rows)
        assert all(isinstance(outcome(row, host, device, kernel), Exception) for row in rows)
        return
    if update := re.search(r"Update the driver to (\S+) or newer, then", error.fix):
        (major,) = (major for major, floor in DRIVER_FLOORS.items() if floor == update[1])
        host = Machine(Driver(CudaVersion(major, 0)), host.gpus)
    elif update := re.search(r"Move to a JetPack with CUDA (\d+), .*then", error.fix):
        host = Machine(Driver(CudaVersion(int(update[1]), 0)), host.gpus)
    assert kernel in outcome(built(*command.groups()), host, device, kernel).kernels


@pytest.mark.parametrize("installed", [(), ("12.2", "sm80"), ("12.8", ""), ("13.0", "")])
def test_every_fix_builds_a_variant_that_is_then_accepted(installed):
    variants = built(*installed) if installed else ()
    for sm in ALL_SMS:
        for cuda in DRIVERS:
            for kernel in MATRIX.kernels:
                check_advice(variants, machine(cuda, sm), 0, kernel)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    variants=st.lists(st.sampled_from(BUILDABLE), unique_by=id, max_size=4),
    sms=st.lists(st.sampled_from(ALL_SMS), min_size=2, max_size=3),
    cuda=st.sampled_from(DRIVERS),
    kernel=st.sampled_from(list(MATRIX.kernels)),
)
def test_fixes_work_on_hosts_that_mix_gpus(variants, sms, cuda, kernel):
    for device in range(len(sms)):
        check_advice(variants, machine(cuda, *sms), device, kernel)


def test_a_fix_for_one_gpu_keeps_the_others_working():
    error = outcome(built("12.2", "sm80"), machine(CudaVersion(12, 8), 86, 120), device=1)
    assert error.fix == "llmkern build --cuda 12.9 --arch sm80,sm120 --install"


@pytest.mark.parametrize(
    ("sm", "driver", "expected"),
    [
        (86, (12, 0), "cu129-sm80"),
        (89, (12, 2), "cu124-sm89"),
        (89, (13, 0), "cu124-sm89"),
        (80, (13, 0), "cu130-sm80"),
        (121, (12, 9), "cu129-sm120"),
        (87, (13, 0), None),
    ],
)
def test_the_most_specific_target_wins_and_then_the_newest_cuda(sm, driver, expected):
    variants = built("12.4", "sm89") + built("12.9", "sm80,sm120") + built("13.0", "sm80")
    choice = choose(variants, Gpu("GPU", sm), Driver(CudaVersion(*driver)))
    assert (choice.variant and choice.variant.name) == expected
    assert {*choice.rejected, expected} - {None} == {variant.name for variant in variants}


def test_a_cuda_13_build_on_a_cuda_12_driver_gets_both_ways_out():
    error = outcome(built("13.0", ""), machine(CudaVersion(12, 8), 90))
    assert error.code == "driver-too-old"
    assert "580.65.06" in error.fix
    assert "--cuda 12.9 --arch sm90" in error.fix


def test_a_gpu_below_ampere_is_offered_no_build():
    error = outcome(built("12.2", ""), machine(CudaVersion(12, 4), 75))
    assert error.code == "gpu-unsupported"
    assert "llmkern build" not in str(error)


def test_a_skipped_kernel_names_both_the_gpu_and_the_toolkit():
    error = outcome(built("12.2", "sm80"), machine(CudaVersion(12, 4), 80), kernel="hopper")
    assert "needs sm90" in error.message
    assert "needs CUDA 12.3" in error.message


def test_a_checkout_that_was_never_built_is_told_to_build_for_this_machine():
    error = outcome((), machine(CudaVersion(12, 4), 80), buildable=())
    assert error.fix == "llmkern build --install"


@pytest.mark.parametrize(
    ("container", "wsl", "advice"),
    [(True, False, "--gpus all"), (False, True, "Windows driver"), (False, False, "nvidia-smi")],
)
def test_the_fix_for_no_driver_suits_where_the_process_runs(container, wsl, advice):
    error = outcome((), Machine(None, container=container, wsl=wsl))
    assert error.code == "no-driver"
    assert advice in error.fix
