"""Drivers older and newer than the toolkit, and the capture of a graph."""

import pytest
import torch

from llmkern import sim
from llmkern.errors import KernelUnavailableError, LaunchError
from llmkern.sim import tensor_map
from llmkern.sim.faults import Fault
from sim.harness import PROJECT, probes

KIB = 1024


def device(sm, **options):
    return sim.device(sm, project=PROJECT, **options)


def call(op, *arguments):
    out = torch.zeros(1, dtype=torch.int32)
    probes.call("host", op, out, *arguments)
    return out.item()


def test_a_toolkit_without_versioned_lookups_runs_on_an_older_driver():
    with device("sm80", cuda="12.2"):
        call("look_up_unversioned")
    with device("sm80", cuda="12.2", driver="12.0"):
        assert call("overlap", True) == 1
        with pytest.raises(LaunchError, match=r"CUDA 12\.0 has no functions of 12020"):
            call("look_up_unversioned")


def test_the_loader_sees_the_drivers_version():
    with device("sm80", driver="11.8"), pytest.raises(KernelUnavailableError, match=r"11\.8"):
        call("overlap", True)


@pytest.mark.parametrize("op", ["synchronise", "through_allocation"])
def test_capture_forbids_synchronising_and_allocating(op):
    with device("sm80", capturing=True) as gpu:
        with pytest.raises(LaunchError, match="cudaErrorStreamCaptureUnsupported"):
            call(op)
        gpu.capturing = False
        assert call(op) == (op == "through_allocation")


@pytest.mark.parametrize(
    ("driver", "capturing", "overlaps"),
    [("12.2", False, True), ("12.2", True, False), ("12.3", True, True)],
)
def test_a_launch_overlaps_unless_an_old_driver_is_capturing(driver, capturing, overlaps):
    with device("sm90", driver=driver, capturing=capturing):
        assert call("overlap", True) == 1
        if overlaps:
            assert call("overlap_on_any_driver") == 1
            with pytest.raises(sim.SimulationError, match=r"griddepcontrol\.wait"):
                call("overlap", False)
        else:
            assert call("overlap", False) == 1
            with pytest.raises(LaunchError, match="an overlapped launch is not allowed"):
                call("overlap_on_any_driver")


def test_a_kernels_first_launch_may_be_captured_on_an_old_driver():
    with device("sm80", driver="12.1", capturing=True):  # No other test has loaded one here.
        assert call("overlap", True) == 1


def encode(matrix, *, mended):
    out = torch.empty(tensor_map.SIZE, dtype=torch.uint8)
    probes.call("host", "encode_map", matrix, 16, 0, out, mended)
    return out.numpy().tobytes()


@pytest.mark.parametrize("driver", ["12.9", "13.2", "13.3"])
def test_the_map_of_a_small_sliced_tensor_is_mended_on_blackwell(driver):
    # These span 16 bytes less than 128 KiB, and all of it.
    small, large = torch.zeros(2, 128 * KIB + 16, dtype=torch.uint8)
    small, large = (
        t.as_strided((2, n), (96 * KIB, 1)) for t, n in ((small, 32 * KIB - 16), (large, 32 * KIB))
    )
    with device("sm100", driver=driver):
        with pytest.raises(Fault, match="bit 85"):
            tensor_map.decode(encode(small, mended=False))
        assert tensor_map.decode(encode(small, mended=True)).shape == (32 * KIB - 16, 2)
        assert encode(large, mended=True) == encode(large, mended=False)


@pytest.mark.parametrize(("sm", "driver"), [("sm90", "13.2"), ("sm100", "13.4")])
def test_a_right_map_is_left_alone(sm, driver):
    sliced = torch.zeros(8, 512, dtype=torch.uint8)[:, :256]
    with device(sm, driver=driver):
        assert encode(sliced, mended=True) == encode(sliced, mended=False)
