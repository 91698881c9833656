"""`llmkern provide`, into real environments."""

import json
import subprocess
import zipfile

import pytest
from typer.testing import CliRunner

from llmkern.cli import app
from llmkern.errors import RequestError
from support import REPOSITORY, layered_python, run
from support.wheels import tiny_wheel

WHEEL = "flash_attn-2.8.3+llmkern-py3-none-any.whl"


@pytest.fixture
def python(tmp_path, monkeypatch):
    """That of the active environment, which has llmkern."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "my env"))
    return layered_python(tmp_path / "my env", REPOSITORY / "python")


@pytest.fixture
def packages(python):
    (folder,) = python.parents[1].glob("lib/*/site-packages")
    return folder


def provide(*arguments):
    return CliRunner().invoke(app, ["provide", *arguments], catch_exceptions=False)


def add(packages, name, version, *files):
    """Leave a distribution as an installer would."""
    zipfile.ZipFile(tiny_wheel(packages.parent, version, name=name)).extractall(packages)
    with (packages / f"{name}-{version}.dist-info/RECORD").open("a") as record:
        for file in files:
            (packages / file).parent.mkdir(exist_ok=True)
            (packages / file).write_text("theirs = True")
            record.write(f"{file},,\n")


def test_the_wheel_is_the_same_each_time_and_passes_audit(python, tmp_path):
    provide("flash-attn")
    reply = json.loads(provide("Flash_Attn", "--out", "a b/c", "--json").stdout)
    assert reply == {"wheel": f"a b/c/{WHEEL}", "installed": False}
    assert [path.name for path in (tmp_path / "dist").iterdir()] == [WHEEL]
    assert (tmp_path / "dist" / WHEEL).read_bytes() == (tmp_path / reply["wheel"]).read_bytes()
    assert CliRunner().invoke(app, ["audit", reply["wheel"]]).exit_code == 0


def test_a_real_flash_attn_is_replaced_only_on_request(python, packages):
    add(packages, "flash_attn", "2.7.4", "flash_attn_2_cuda.py")
    assert "would replace flash_attn 2.7.4" in provide("flash-attn").output
    with pytest.raises(RequestError, match=r"(?s)the real flash_attn 2\.7\.4.*--replace"):
        provide("flash-attn", "--install")
    assert (packages / "flash_attn_2_cuda.py").exists()

    provide("flash-attn", "--install", "--replace")
    assert sorted(path.name for path in packages.glob("flash*")) == [
        "flash_attn",
        "flash_attn-2.8.3+llmkern.dist-info",
        "flash_attn_interface.py",
    ]
    provide("flash-attn", "--install", "--no-fa3")  # It may replace itself.
    assert not (packages / "flash_attn_interface.py").exists()


def test_a_real_fa3_keeps_its_module(python, packages):
    add(packages, "flash_attn_3", "3.0.0", "flash_attn_interface.py")
    assert "leaves out flash_attn_interface" in provide("flash-attn").output
    names = zipfile.ZipFile(f"dist/{WHEEL}").namelist()
    assert "flash_attn/flash_attn_interface.py" in names
    assert "flash_attn_interface.py" not in names


@pytest.mark.parametrize("owner", ["flash_attn_4", None])
def test_a_flash_attn_that_no_installer_would_remove_is_never_overwritten(python, packages, owner):
    add(packages, owner or "other", "4.0", "flash_attn/__init__.py")
    if not owner:
        (packages / "other-4.0.dist-info/RECORD").unlink()
    with pytest.raises(RequestError, match=f"flash_attn comes from .*{owner or '__init__.py'}"):
        provide("flash-attn", "--install", "--replace")
    assert (packages / "flash_attn/__init__.py").read_text() == "theirs = True"


def test_an_environment_without_llmkern_is_told_so(python, packages):
    (packages / "outer.pth").unlink()
    with pytest.raises(RequestError, match="has no llmkern"):
        provide("flash-attn", "--install")
    provide("flash-attn")
    zipfile.ZipFile(f"dist/{WHEEL}").extractall(packages)
    error = run(python, "-c", "import flash_attn", status=1).stderr
    assert "the llmkern that it needs is not installed" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["xformers"], "no stand-in for 'xformers'"),
        (["flash-attn", "--replace"], "only has a meaning with --install"),
        (["flash-attn", "--out", "my env/pyvenv.cfg"], "cannot be written to"),
    ],
)
def test_a_wrong_request_says_why(python, arguments, message):
    with pytest.raises(RequestError, match=message):
        provide(*arguments)


@pytest.mark.full
def test_doctor_notes_the_stand_in_and_finds_no_fault_in_it(python, packages):
    provide("flash-attn")
    zipfile.ZipFile(f"dist/{WHEEL}").extractall(packages)
    reply = subprocess.run([python, "-m", "llmkern", "doctor", "--json"], capture_output=True)
    (finding,) = (f for f in json.loads(reply.stdout)["findings"] if "flash-attn" in f["message"])
    assert (finding["code"], finding["severity"]) == ("stand-in", "note")
