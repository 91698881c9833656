"""How doctor runs a package's checks."""

from dataclasses import replace

import pytest

from llmkern.doctor import judged, machine_file, self_test
from llmkern.doctor.diagnose import try_install
from llmkern.doctor.diagnosis import judge
from llmkern.runtime.machine import Gpu
from support import SAMPLE, edit

CHECKS = """
import os

def right(device): ...

def wrong(device):
    raise AssertionError(f"3 of 8 values differ on {device}")

CHECKS = {"scale": right, "hopper": wrong, "fatal": lambda device: os.abort()}
"""

ON_THE_SIMULATOR = f"""
import torch
from llmkern import sim
from sample._C import kernels

def doubles(device, expected):
    out = torch.empty(3)
    with sim.device("sm80", project={str(SAMPLE)!r}):
        kernels.call("scale", "scale", out, torch.ones(3), 2.0)
    torch.testing.assert_close(out, torch.full([3], expected))

CHECKS = {{"scale": lambda d: doubles(d, 2.0), "hopper": lambda d: doubles(d, 3.0)}}
"""


@pytest.fixture
def checked(site, monkeypatch):
    options = 'self_test="sample.checks", alternatives={"hopper": "use scale"}'
    edit(site / "sample/_C/__init__.py", "__path__", f"__path__, {options}")
    (site / "sample/checks.py").write_text(CHECKS)
    monkeypatch.syspath_prepend(site)
    return site


@pytest.mark.usefixtures("checked")
def test_a_wrong_answer_names_the_kernel_the_gpu_and_what_to_use_instead(saved):
    machine = replace(machine_file.read(saved()), gpus=(Gpu("V100", 70), Gpu("H100", 90)))
    diagnosis = try_install(judge(machine, judged.installed("sample")), 60, run_kernels=True)
    assert [gpu.self_test for gpu in diagnosis.gpus] == [{}, {"scale": True, "hopper": False}]
    finding = diagnosis.findings[-1]
    assert (finding.code, finding.severity) == ("self-test-failed", "error")
    assert "sample's hopper failed its self-test on cuda:1" in finding.message
    assert "3 of 8 values differ on cuda:1" in finding.message
    assert "use scale" in finding.fix


@pytest.mark.usefixtures("checked")
def test_a_kernel_that_kills_the_process_does_not_lose_the_others():
    outcome = self_test.run("sample", "cuda:0", ["fatal", "unchecked", "scale"], 60)
    assert (outcome.passed, list(outcome.failed)) == (["scale"], ["fatal"])
    assert "crashed (Aborted)" in outcome.failed["fatal"].message


def test_a_compiled_kernel_is_held_to_its_known_answer(checked):
    (checked / "sample/checks.py").write_text(ON_THE_SIMULATOR)
    outcome = self_test.run("sample", "cpu", ["scale", "hopper"], 600)
    assert (outcome.passed, list(outcome.failed)) == (["scale"], ["hopper"])
    assert "Mismatched elements: 3 / 3" in outcome.failed["hopper"].message


def test_a_package_that_cannot_be_imported_fails_every_kernel(checked):
    (checked / "sample/__init__.py").write_text("1 / 0")
    outcome = self_test.run("sample", "cuda:0", ["scale", "hopper"], 60)
    assert (outcome.passed, list(outcome.failed)) == ([], ["scale", "hopper"])
    assert "ZeroDivisionError" in outcome.failed["scale"].message
