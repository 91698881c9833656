import csv
import hashlib
import sys
import zipfile
from base64 import urlsafe_b64encode

import pytest
from packaging.metadata import Metadata

from llmkern.build import notices
from support import build_sample, edit, run

SM80 = "--cuda", "12.9", "--arch", "sm80"


def licensing(wheel):
    """The wheel's metadata, validated, and the text of each licence file that it declares."""
    (info,) = (p for p in zipfile.Path(wheel).iterdir() if p.name.endswith(".dist-info"))
    metadata = Metadata.from_email((info / "METADATA").read_bytes())
    declared = metadata.license_files
    return metadata, {name: (info / "licenses" / name).read_text("utf-8") for name in declared}


def test_a_wheel_declares_the_licences_of_what_is_linked_in_and_no_others(sample_wheel):
    metadata, texts = licensing(sample_wheel)
    assert "libcudart_static.a" in texts["third-party/cuda-eula.txt"]
    assert "GCC RUNTIME LIBRARY EXCEPTION" in texts["third-party/gcc-runtime.txt"]
    assert "libstdc++" in texts["third-party/NOTICE.txt"]
    assert "third-party/cutlass.txt" not in texts
    assert metadata.license_expression is None  # The sample states no licence of its own.


def test_the_projects_licence_stays_and_pip_is_told_what_the_wheel_will_say(project, tmp_path):
    edit(project / "build_matrix.toml", "schema = 1", 'cutlass = "4.3.5"')
    edit(project / "build_matrix.toml", "[kernels.scale]", '[kernels.scale]\nlibraries = "cutlass"')
    own = """[project]
license = "MIT OR ISC"
license-files = ["COPYING"]
authors = [{ name = "Zoë" }]
readme = { text = "Größe\\n\\nFrom: here", content-type = "text/plain" }"""
    edit(project / "pyproject.toml", "[project]", own)
    (project / "COPYING").write_text("Ours")

    wheel = build_sample(tmp_path / "dist", *SM80, project=project)
    metadata, texts = licensing(wheel)
    assert texts["COPYING"] == "Ours"
    assert "NVIDIA CORPORATION" in texts["third-party/cutlass.txt"]
    assert metadata.license_expression.startswith("(MIT OR ISC) AND Apache-2.0 AND LicenseRef-NV")
    assert (metadata.author, metadata.description.strip()) == ("Zoë", "Größe\n\nFrom: here")

    hook = "from llmkern.build.backend import prepare_metadata_for_build_wheel as hook"
    call = f"print(hook({str(tmp_path)!r}, dict(cuda='12.9', arch='80')))"
    info = run(sys.executable, "-c", f"{hook}; {call}", cwd=project).stdout.strip()
    for name in ("METADATA", "licenses/third-party/cutlass.txt"):
        assert (tmp_path / info / name).read_bytes() == zipfile.ZipFile(wheel).read(
            f"{info}/{name}"
        )


def test_the_record_lists_every_file_with_its_hash(sample_wheel):
    with zipfile.ZipFile(sample_wheel) as wheel:
        *names, record = wheel.namelist()
        rows = list(csv.reader(wheel.read(record).decode().splitlines()))
        contents = list(map(wheel.read, names))
    digests = (urlsafe_b64encode(hashlib.sha256(c).digest()).decode().strip("=") for c in contents)
    expected = zip(names, digests, contents, strict=True)
    assert rows == [*([n, f"sha256={d}", str(len(c))] for n, d, c in expected), [record, "", ""]]


@pytest.mark.parametrize(
    ("own", "whole"),
    [
        ("", "BSD-3-Clause"),
        ("MIT", "MIT AND BSD-3-Clause"),
        ("MIT AND BSD-3-Clause", "MIT AND BSD-3-Clause"),
        ("MIT OR BSD-3-Clause", "(MIT OR BSD-3-Clause) AND BSD-3-Clause"),
    ],
)
def test_an_expression_gains_each_licence_once(own, whole):
    assert notices.expression([notices.CUTLASS], own) == whole
