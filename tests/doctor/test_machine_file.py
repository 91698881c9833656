import json
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llmkern.doctor import judged, machine_file
from llmkern.doctor.diagnosis import judge
from llmkern.errors import MalformedError
from llmkern.project.request import Request
from llmkern.runtime.machine import Machine


def test_a_machine_reads_back_as_it_was_saved(saved, tmp_path):
    machine = machine_file.read(saved("rtx5090", driver={"library_version": "570.153.02"}))
    machine_file.save(machine, tmp_path / "again.json")
    assert machine_file.read(tmp_path / "again.json") == machine


def test_saved_paths_keep_no_name_of_a_user_or_a_host(saved):
    machine = machine_file.read(saved())
    library = "/nfs/node7/libby/cuda-12.4/lib64/stubs/libcuda.so.1"
    machine = replace(
        machine,
        driver=replace(machine.driver, library=library),
        driver_error="/home/ada lovelace/lib/libcuda.so.1: file too short",
    )
    fields = machine_file.to_json(machine)
    assert fields["driver"]["library"] == "/*/*/*/cuda-12.4/lib64/stubs/libcuda.so.1"
    assert fields["driver_error"] == "/*/*/lib/libcuda.so.1: file too short"


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"Here it is:\n\n```json\n{text}\n```\nThanks!".encode(),
        lambda text: text.replace('"8.0"', "8").replace("NVIDIA A", "NVIDIA\xa0A").encode(),
        lambda text: text.replace('"8.0"', "8.0").replace('"2.30"', "2.30").encode(),
        lambda text: text.replace('"8.0"', '"sm_80"').replace('"driver"', '"Driver"').encode(),
        lambda text: f'{{"ok": true, "machine": {text}}}'.encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved, rewrite):
    path = saved(glibc="2.30")
    clean = machine_file.read(path)
    path.write_bytes(rewrite(path.read_text()))
    assert machine_file.read(path) == clean


@pytest.mark.parametrize(
    ("rewrite", "words"),
    [
        (lambda text: text[:100], "line"),
        (lambda text: "", "line 1"),
        (lambda text: "[]", 'no "schema"'),
        (lambda text: "[" * 10**5, "recursion"),
        (lambda text: text + " " * (1 << 20), "limit of 1 MiB"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "schema 2"),
        (lambda text: text.replace('"8.0"', '"Ampere"'), "gpus.0.capability: 'Ampere'"),
        (lambda text: text.replace('"torch"', '"troch"'), "torch: Field required"),
        (lambda text: text.replace('"wsl": false', '"wsl": false, "WSL": true'), "two different"),
    ],
)
def test_a_malformed_file_gets_one_line_that_names_the_place(saved, rewrite, words):
    path = saved()
    path.write_text(rewrite(path.read_text()))
    with pytest.raises(MalformedError) as raised:
        machine_file.read(path)
    assert words in str(raised.value)
    assert str(raised.value).isprintable()


@pytest.fixture(scope="module")
def planned():
    return judged.planned(Request.parse(["12.9"]), Machine(None), "llmkern")


VALUES = st.none() | st.integers() | st.floats() | st.text(max_size=5) | st.lists(st.none())
VALUES |= st.sampled_from([{}, "0.0", "99.9", "9.0a", "1.2.3"])


@settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(data=st.data(), value=VALUES)
def test_any_value_in_any_place_is_judged_or_refused(saved, planned, data, value):
    path = saved()
    fields = json.loads(path.read_text())
    table = data.draw(st.sampled_from([fields, fields["driver"], fields["torch"], *fields["gpus"]]))
    table[data.draw(st.sampled_from(sorted(table)))] = value
    path.write_text(json.dumps(fields))
    try:
        machine = machine_file.read(path)
    except MalformedError:
        return
    diagnosis = judge(machine, planned)
    assert diagnosis.findings or all(gpu.variant for gpu in diagnosis.gpus)
