"""Reports of collect_env, as people paste them."""

import html
import json
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmkern.doctor import collect_env, machine_file
from llmkern.doctor.collect_env import Answers
from llmkern.doctor.diagnose import diagnose
from llmkern.doctor.gpu_names import capability_of
from llmkern.project.request import Request
from llmkern.runtime.errors import RequestError
from llmkern.runtime.machine import Driver, Gpu, Machine, Torch
from llmkern.runtime.targets import CudaVersion
from support import SAMPLE, run, run_llmkern

PLAIN, SECTIONS = (
    (Path(__file__).parent / "reports" / n).read_text() for n in ("torch.txt", "sections.md")
)
A100S = (
    "\nGPU 0: NVIDIA A100-SXM4-80GB\nGPU 1: NVIDIA A100-SXM4-80GB\n  MIG 3g.40gb     Device  0:\n"
)
UNAVAILABLE = {"available: True": "available: False"}
ORIN = {A100S: "GPU 0: Orin (nvgpu)", "el9.x86_64-x86_64": "tegra-aarch64", "550.144.03": "540.4.0"}


def machine(text, **answers):
    return collect_env.read(text, Answers(**answers)).machine


def changed(changes):
    text = PLAIN
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    return text


def test_both_layouts_give_the_whole_machine():
    assert machine(PLAIN) == Machine(
        Driver(CudaVersion(12, 4), version="550.144.03"),
        (Gpu("NVIDIA A100-SXM4-80GB", 80),) * 2,
        glibc="2.34",
        torch=Torch("2.6.0+cu124", CudaVersion(12, 4)),
    )
    assert machine(SECTIONS) == Machine(
        Driver(CudaVersion(12, 8), version="570.153.02"),
        (Gpu("NVIDIA GeForce RTX 5090", 120),),
        glibc="2.39",
        container=True,
        torch=Torch("2.7.1+cu128", CudaVersion(12, 8)),
    )


def test_the_report_that_torch_prints_here_is_read():
    import torch

    printed = run(sys.executable, "-m", "torch.utils.collect_env").stdout
    assert machine(printed).torch.version == torch.__version__


@pytest.mark.parametrize("text", [PLAIN, SECTIONS], ids=["plain", "sections"])
@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode("utf-8-sig"),
        lambda text: f"[Bug]: caf\xe9\n{text}".encode("cp1252"),
        lambda text: text.replace("\n", "\n> > ").encode(),
        lambda text: text.replace("\n", "\n\n").encode(),
        lambda text: text.replace("\n", "<br>\n").replace(" ", "&nbsp;").encode(),
        lambda text: html.escape(text).replace("_", "\\_").replace("[", "\\[").encode(),
        lambda text: text.replace("PyTorch version", "**PyTorch version**").encode(),
        lambda text: (text + text).encode(),
    ],
)
def test_a_report_as_people_paste_it_reads_like_a_clean_one(tmp_path, text, rewrite):
    (tmp_path / "report").write_bytes(rewrite(text))
    assert machine_file.read(tmp_path / "report") == machine(text)


@pytest.mark.parametrize("line_end", [" ", "\n2025-06-01T10:00:00.123Z ", "\n(worker pid=7) "])
def test_a_report_that_lost_its_line_ends_or_comes_from_a_log_is_read(line_end):
    assert machine(PLAIN.replace("\n", line_end)) == machine(PLAIN)


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({A100S: "GPU 0: NVIDIA GeForce RTX 5090"}, "torch-lacks-gpu", "takes 12.8"),
        ({A100S: "8 x Tesla T4"}, "gpu-unsupported", "7.5"),
        ({A100S: "No CUDA", "550.144.03": "No CUDA", **UNAVAILABLE}, "no-driver", "nvidia-smi"),
        ({"PyTorch: 12.4": "PyTorch: None", **UNAVAILABLE}, "torch-cpu-only", "without CUDA"),
        ({": 12.4": ": 13.0", "+cu124": "", **UNAVAILABLE}, "torch-needs-newer-driver", "580"),
        ({"Collecting": "Error 802: system not", **UNAVAILABLE}, "fabric-not-ready", "802"),
        ({"[conda]": "CUDA_VISIBLE_DEVICES=\n", **UNAVAILABLE}, "gpus-hidden", "''"),
        (UNAVAILABLE, "driver-failed", "sees no GPU"),
        ({"version: 2.6.0+cu124": "version: N/A"}, "broken-package", "could not import"),
        ({"0.21.0": "0.23.0"}, "broken-package", "built for torch 2.8"),
        ({"0.21.0+cu124": "0.21.0+cu118"}, "broken-package", "built for CUDA 11"),
        ({"[conda]": "[pip3] nvidia-nccl-cu11==2.19.3\n"}, "library-conflict", "nccl-cu11 and"),
    ],
)
def test_each_fault_in_a_report_is_its_only_finding(tmp_path, changes, code, words):
    (tmp_path / "report").write_text(changed(changes))
    request = Request.parse(["12.9"])
    found = diagnose(saved=tmp_path / "report", request=request, package="llmkern").findings
    assert [(finding.code, words in finding.message) for finding in found] == [(code, True)]


def test_a_newer_torch_that_sees_the_gpu_runs_on_a_compat_library():
    assert machine(changed({": 12.4": ": 13.0"})).driver.cuda == (13, 0)


def test_a_jetsons_driver_has_the_cuda_of_its_toolkit():
    orin = machine(changed(ORIN | {"12.2.140": "12.6.68"}))
    assert (orin.platform, orin.gpus[0].sm, orin.driver.cuda) == ("linux-aarch64", 87, (12, 6))


@pytest.mark.parametrize(
    ("changes", "words", "answers"),
    [
        ({"A100-SXM4-80GB": "Graphics Device"}, '"NVIDIA Graphics Device"', {"gpu": "8.9"}),
        ({A100S: "Could not collect"}, "which GPU", {"gpu": "H100"}),
        ({"550.144.03": "Could not collect"}, "driver's version", {"driver": "570.86"}),
        (ORIN | {"12.2.140": "Could not collect"}, "JetPack", {"driver": "12.6"}),
        ({PLAIN[PLAIN.index("OS:") :]: ""}, "has; and the driver", {"gpu": "90", "driver": "580"}),
    ],
)
def test_what_a_report_leaves_open_is_asked_for_by_name(changes, words, answers):
    with pytest.raises(RequestError) as raised:
        machine(changed(changes))
    assert words in raised.value.message
    assert all(f"--{option}" in raised.value.fix for option in answers)
    assert machine(changed(changes), **answers).gpus


def test_two_machines_in_one_text_are_refused():
    with pytest.raises(RequestError, match="two reports that differ, on lines 2 and 49"):
        machine(PLAIN + SECTIONS)


def test_one_command_answers_a_report(tmp_path):
    (tmp_path / "issue.md").write_text(SECTIONS.replace("GeForce RTX 5090", "Z9"))
    arguments = "doctor", "--machine", tmp_path / "issue.md", "--cuda", "12.9", "--json"
    assert '"NVIDIA Z9"' in run_llmkern(*arguments, cwd=SAMPLE, status=2).stderr
    report = json.loads(run_llmkern(*arguments, "--gpu", "12.0", cwd=SAMPLE).stdout)
    assert (report["gpus"][0]["variant"], report["findings"]) == ("cu129-sm120", [])


def test_names_that_look_alike_are_told_apart():
    names = {
        "Quadro RTX 5000": 75,
        "NVIDIA RTX A5000": 86,
        "NVIDIA RTX 5000 Ada Generation": 89,
        "NVIDIA RTX PRO 5000 Blackwell": 120,
        "NVIDIA GeForce RTX 4090 D": 89,
        "RTX 5000": None,
        "NVIDIA A10G": 86,
        "GRID A100D-40C": 80,
        "NVIDIA RTX A1000": 86,
        "NVIDIA H20-3e": 90,
        "NVIDIA GB10": 121,
        "NVIDIA GB200": 100,
        "NVIDIA GH200 480GB": 90,
        "NVIDIA L20Z": None,
    }
    assert {name: capability_of(name) for name in names} == names


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, len(PLAIN)), st.integers(0, 200), st.text("019.:|> \nGPU", max_size=8))
def test_a_damaged_report_is_read_or_refused(start, length, filling):
    try:
        found = machine(PLAIN[:start] + filling + PLAIN[start + length :])
    except RequestError as error:
        assert error.message.isprintable()  # noqa: PT017
    else:
        assert found.driver is None or found.gpus
