import io
import random
import struct
import zipfile
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llmkern.audit import fatbin, unzip
from llmkern.audit.library import gpu_code
from llmkern.audit.report import audit
from llmkern.errors import MalformedError, RequestError
from support import run_llmkern

fuzz = settings(
    derandomize=True,
    deadline=None,
    max_examples=200,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
WORDS = st.sampled_from([b"\0" * 4, b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f"])
# Where to write, as a fraction of the length, and what.
EDITS = st.lists(st.tuples(st.floats(0, 1), WORDS | st.binary(max_size=4)), min_size=1, max_size=6)


def damaged(data, edits, places):
    changed = bytearray(data)
    for fraction, word in edits:
        at = places[int(fraction * (len(places) - 1))]
        changed[at : at + len(word)] = word
    return bytes(changed)


def refusal(subject):
    with pytest.raises(RequestError) as raised:
        audit(subject)
    assert raised.value.message.isprintable()  # One line.
    return raised.value.message


@pytest.fixture(scope="module")
def code(compiled):
    return gpu_code(compiled / "mixed.so")


@fuzz
@given(edits=EDITS, in_headers=st.booleans())
def test_a_damaged_fatbin_is_read_or_refused_and_never_crashes(code, edits, in_headers):
    headers = [at for e in fatbin.entries(code) for at in range(max(e._start - 96, 0), e._start)]
    data = damaged(code, edits, headers if in_headers else range(len(code)))
    with suppress(MalformedError):
        for entry in fatbin.entries(data):
            assert entry.size <= len(data)
            entry.payload()


def test_a_fatbin_cut_at_any_byte_is_refused_or_loses_whole_containers(code):
    whole = [[entry.target for entry in container] for container in fatbin.containers(code)]
    accepted = 0
    for length in range(len(code)):
        with suppress(MalformedError):
            read = [[e.target for e in container] for container in fatbin.containers(code[:length])]
            assert read == whole[: len(read)]
            accepted += 1
    assert accepted <= 8 * len(whole)


def test_an_entry_that_claims_to_be_enormous_is_refused_before_it_is_unpacked(code):
    data = bytearray(code)
    struct.pack_into("<Q", data, 16 + 56, 1 << 40)
    with pytest.raises(MalformedError, match="over the limit"):
        next(fatbin.entries(data)).payload()


@settings(fuzz, max_examples=100)
@given(edits=EDITS)
def test_a_damaged_library_is_read_or_refused_and_never_crashes(compiled, tmp_path, edits):
    data = (compiled / "portable.so").read_bytes()
    (section_table,) = struct.unpack_from("<Q", data, 0x28)
    places = [*range(4, 1500), *range(section_table, len(data))]
    (tmp_path / "a.so").write_bytes(damaged(data, edits, places))
    try:
        assert len(audit(tmp_path / "a.so", [80]).libraries) == 1
    except MalformedError as error:
        assert str(error).isprintable()  # noqa: PT017


@settings(fuzz, max_examples=100)
@given(edits=EDITS)
def test_a_damaged_wheel_is_read_or_refused_and_never_crashes(wheel, edits):
    path = wheel({"demo/__init__.py": "import demo.a", "demo/a.py": "x = 1\n" * 20})
    data = path.read_bytes()
    path.write_bytes(damaged(data, edits, range(len(data))))
    try:
        assert audit(path).libraries == []
    except MalformedError as error:
        assert str(error).isprintable()  # noqa: PT017


@pytest.mark.parametrize("length", [0, 3, 10, 64, 5000, -1])
def test_a_cut_off_library_gets_one_line_alone_and_a_finding_in_a_wheel(
    compiled, wheel, tmp_path, length
):
    short = (compiled / "portable.so").read_bytes()[:length]
    (tmp_path / "short.so").write_bytes(short)
    assert "short.so" in refusal(tmp_path / "short.so")
    (finding,) = audit(wheel({"demo/short.so": short})).findings
    assert (finding.code, finding.severity) == ("malformed-file", "error")


def test_a_cut_off_wheel_gets_one_line(sample_wheel, tmp_path):
    (tmp_path / "a.whl").write_bytes(sample_wheel.read_bytes()[:-500])
    result = run_llmkern("audit", tmp_path / "a.whl", "--json", status=2)
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1


def test_a_major_version_alone_is_not_taken_for_a_gpu(compiled):
    result = run_llmkern("audit", compiled / "mixed.so", "--arch", "12", status=2)
    assert "sm120 or 12.0" in result.stderr


def test_a_wheel_whose_members_are_stored_reads_like_a_deflated_one(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.whl", "w", zipfile.ZIP_STORED) as archive:
        archive.writestr("demo/__init__.py", "import demo.gone")
    assert [finding.code for finding in audit(tmp_path / "a.whl").findings] == ["dangling-import"]


@pytest.mark.parametrize("size", [0, 1, 1 << 20, (5 << 20) + 1])
def test_a_member_is_unpacked_to_the_byte_however_well_it_compresses(wheel, tmp_path, size):
    files = {"zeros": bytes(size), "noise": random.Random(size).randbytes(size)}
    unzip.extract(wheel(files), tmp_path / "out")
    assert {name: (tmp_path / "out" / name).read_bytes() for name in files} == files


@pytest.mark.parametrize("lie", [{"file_size": 10}, {"CRC": 1}])
def test_a_member_that_is_not_what_it_declares_is_refused(tmp_path, lie):
    with zipfile.ZipFile(tmp_path / "a.whl", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("demo/data", bytes(1 << 22))
        for field, value in lie.items():
            setattr(archive.filelist[0], field, value)
    assert "wrong size or checksum" in refusal(tmp_path / "a.whl")


def test_a_path_that_does_not_exist_is_wrong_usage(tmp_path):
    assert "is not a file, a folder or an installed package" in refusal(tmp_path / "gone.whl")


@pytest.mark.parametrize("name", ["../escaped", "demo/../../escaped", "{folder}/escaped"])
def test_a_member_cannot_leave_the_temporary_folder(wheel, tmp_path, monkeypatch, name):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    path = wheel({name.format(folder=tmp_path): "text"})
    assert "lies outside it" in refusal(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_wheel_past_the_size_limit_is_refused_from_its_directory_alone(tmp_path):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("demo/large.so", "")
        archive.filelist[0].file_size = unzip.MAX_UNPACKED_BYTES + 1
    (tmp_path / "a.whl").write_bytes(content.getvalue())
    assert "The limit is 16 GiB" in refusal(tmp_path / "a.whl")


def test_a_wheel_past_the_member_limit_is_refused(wheel, monkeypatch):
    monkeypatch.setattr(unzip, "MAX_MEMBERS", 2)
    assert "has 3 members" in refusal(wheel(dict.fromkeys("abc", "")))


def test_names_from_a_wheel_are_printed_as_text(wheel, compiled):
    name = "demo/[bold]\x1b[2J\n:smile:.so"
    path = wheel({name: (compiled / "portable.so").read_bytes()})
    printed = run_llmkern("audit", path, "--arch", "sm80", status=1).stdout
    assert r"demo/[bold]\x1b[2J\n:smile:.so has no code that runs on sm80" in printed
    assert "\x1b" not in printed
