"""Doctor on this machine, with a fake driver and with neighbours that the tests break."""

import json

import pytest

from llmkern.doctor import imports, machine_file
from llmkern.doctor.environment import Environment
from llmkern.doctor.files import Files
from llmkern.engines.optional_packages import OPTIONAL_PACKAGES
from llmkern.runtime.machine import Machine, probe_in_child
from support import copy_sample, run_llmkern
from support.machines import A100, H100, c_library

NEIGHBOURS = {neighbour.name: neighbour for neighbour in OPTIONAL_PACKAGES}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def doctor(*arguments, cwd):
    output = run_llmkern("doctor", "--package", "sample", "--json", *arguments, cwd=cwd, status=1)
    report = json.loads(output.stdout)
    return report, {finding["code"]: finding for finding in report["findings"]}


@pytest.fixture
def without_torch(site):
    write(site, {"sitecustomize.py": "import sys\nsys.modules['torch'] = None"})


@pytest.fixture(scope="module")
def files():
    return Files()


@pytest.fixture
def neighbour(site, files):
    def judge(name, timeout=60):
        environment = Environment(files, Machine(None), imports.Attempt(), timeout)
        return NEIGHBOURS[name].finding(environment)

    return judge


@pytest.mark.usefixtures("without_torch")
def test_each_gpu_gets_its_variant_and_the_saved_machine_is_judged_alike(driver, tmp_path):
    driver(H100, A100)
    report, findings = doctor("--save", "machine.json", cwd=tmp_path)
    assert [gpu["variant"] for gpu in report["gpus"]] == ["cu129-sm90", "cu129-sm80"]
    assert report["machine"]["driver"]["cuda"] == "12.8"
    assert list(findings) == ["torch-missing"]
    assert tmp_path.name not in (tmp_path / "machine.json").read_text()
    assert doctor("--machine", "machine.json", cwd=tmp_path)[0] == report


@pytest.mark.usefixtures("without_torch")
def test_doctor_needs_neither_torch_nor_a_driver(driver, tmp_path):
    driver().resolve().write_bytes(b"")
    assert list(doctor(cwd=tmp_path)[1]) == ["no-driver", "torch-missing"]


def test_torch_is_described_by_importing_it():
    import torch

    found = imports.ask("describe_torch", timeout=120).torch
    assert (found.version, found.cuda and str(found.cuda)) == (
        torch.__version__,
        torch.version.cuda,
    )


def test_a_torch_that_cannot_be_imported_is_broken_and_not_missing(site, driver, tmp_path):
    driver(A100)
    write(site, {"torch/__init__.py": "raise OSError('libcudnn.so.9: cannot open')"})
    findings = doctor(cwd=tmp_path)[1]
    assert list(findings) == ["broken-package"]
    assert "libcudnn.so.9" in findings["broken-package"]["message"]


@pytest.mark.usefixtures("without_torch")
def test_a_driver_that_hangs_is_a_finding(driver, tmp_path):
    driver(A100, init="hang")
    findings = doctor("--timeout", "1", cwd=tmp_path)[1]
    assert "gave no answer within 1 s" in findings["driver-failed"]["message"]


def test_a_driver_that_crashes_can_be_saved(driver, tmp_path):
    driver(A100, init="crash")
    machine_file.save(probe_in_child(60), tmp_path / "machine.json")
    assert machine_file.read(tmp_path / "machine.json").driver_error == "crashed (Aborted)"


@pytest.mark.usefixtures("without_torch")
def test_a_leftover_folder_that_poses_as_flash_attn_is_named(driver, tmp_path):
    driver(A100)
    (tmp_path / "flash_attn/__pycache__").mkdir(parents=True)
    finding = doctor(cwd=tmp_path)[1]["broken-package"]
    assert f"{tmp_path / 'flash_attn'} poses as flash_attn" in finding["message"]


def test_another_distributions_folder_is_named_with_its_owner(site, neighbour):
    record = "flash_attn/__init__.py,,\n"
    write(site, {"flash_attn/__init__.py": "", "other_kernels-1.0.dist-info/RECORD": record})
    finding = neighbour("flash_attn")
    assert (finding.code, finding.severity) == ("broken-package", "warning")
    assert str(site / "flash_attn") in finding.message
    assert "pip uninstall other-kernels" in finding.fix


def test_a_neighbour_without_its_extension_is_broken(site, neighbour):
    write(site, {"vllm/__init__.py": ""})
    assert "no compiled extension" in neighbour("vllm").message


def test_an_extension_for_another_torch_is_an_abi_mismatch(site, neighbour):
    symbol = "_ZN3c105ErrorC2ENS_14SourceLocationESs"
    c_library(site / "flash_attn_2_cuda.so", f"void {symbol}(void); void* p = {symbol};")
    write(site, {"flash_attn/__init__.py": "import flash_attn_2_cuda"})
    message = neighbour("flash_attn").message
    assert "built for another torch's C++ ABI" in message
    assert "c10::Error" in message


@pytest.mark.parametrize(
    ("source", "timeout", "words"),
    [
        ("import ctypes; ctypes.string_at(0)", 60, "crashed (Segmentation fault)"),
        ("import os; print('no licence', flush=True); os._exit(3)", 60, "status 3: no licence"),
        ("raise SystemExit('bye')", 60, "SystemExit: bye"),
        ("import time; time.sleep(600)", 0.5, "gave no answer"),
    ],
)
def test_a_neighbour_that_crashes_or_hangs_is_a_finding(site, neighbour, source, timeout, words):
    write(site, {"flashinfer/__init__.py": source})
    assert words in neighbour("flashinfer", timeout).message


@pytest.mark.parametrize("source", ["print('chatty', end='')", "from . import kernels"])
def test_a_neighbour_that_works_or_only_lacks_the_driver_is_no_finding(site, neighbour, source):
    write(site, {"flashinfer/__init__.py": source})
    c_library(site / "flashinfer/kernels.so", "void cuAbsent(void); void* p = cuAbsent;")
    assert neighbour("flashinfer") is None


@pytest.mark.usefixtures("without_torch")
def test_a_checkout_in_the_current_folder_is_seen_to_hide_the_install(site, driver, tmp_path):
    driver(A100)
    python = copy_sample(tmp_path / "checkout") / "python"
    findings = doctor(cwd=python)[1]
    assert list(findings) == ["shadowed-package", "torch-missing"]
    assert str(python / "sample") in findings["shadowed-package"]["message"]
    assert str(site / "sample") in findings["shadowed-package"]["message"]
