import re
import sys
import zipfile

import pytest

from llmkern.errors import RequestError
from llmkern.project import scaffold
from llmkern.project.project import Project
from llmkern.toolchain.toml_file import read_toml
from support import REPOSITORY, layered_python, run, run_llmkern, snapshot


def requirement_of(project):
    (requirement,) = read_toml(project / "pyproject.toml")["build-system"]["requires"]
    return requirement


def test_the_package_is_named_after_the_folder(tmp_path):
    run_llmkern("init", tmp_path / "My-Kernels.v2")
    assert Project.at(tmp_path / "My-Kernels.v2").package == "my_kernels_v2"
    assert (tmp_path / "My-Kernels.v2/python/my_kernels_v2/_C/__init__.py").exists()
    assert (tmp_path / "My-Kernels.v2/.github/workflows/wheels.yml").exists()


@pytest.mark.parametrize(
    "name", ["2fast", "my kernels", "kernels-", "größe", "class", "json", "llmkern"]
)
def test_a_name_that_python_could_not_import_is_refused(tmp_path, name):
    with pytest.raises(RequestError, match=name):
        scaffold.create(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("existing", ["README.md", "csrc"])
def test_nothing_is_written_if_anything_is_in_the_way(tmp_path, existing):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / existing).write_text("precious")
    assert existing in run_llmkern("init", tmp_path / "mine", status=2).stderr
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["precious"]


def test_the_project_cannot_fetch_a_strangers_llmkern(tmp_path):
    scaffold.create(tmp_path / "pinned")
    assert re.fullmatch(r"llmkern==[\w.]+\+cpu[\w.]*", requirement_of(tmp_path / "pinned"))
    assert read_toml(tmp_path / "pinned/pyproject.toml")["project"]["dependencies"] == [
        "torch>=2.6"
    ]
    with pytest.raises(RequestError, match="not a URL"):
        scaffold.create(tmp_path / "loose", "llmkern")


def test_the_example_passes_its_tests():
    output = run(sys.executable, "-m", "pytest", "-q", cwd=REPOSITORY / "examples/rms-norm").stdout
    assert re.search(r"\d+ passed", output)


@pytest.mark.full
def test_the_tutorials_commands_work_from_an_installed_wheel(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    checkout = snapshot(tmp_path / "checkout")
    python = layered_python(tmp_path / "venv")
    pip = python, "-m", "pip"
    run(*pip, "wheel", "--no-deps", "-w", tmp_path / "links", checkout)
    run(*pip, "install", "--no-deps", "--ignore-installed", *tmp_path.glob("links/*"))

    commands = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text(), re.S)
    aliases = "".join(f'{tool}() {{ python -m {tool} "$@"; }}\n' for tool in ("pip", "pytest"))
    path = f"{python.parent}:/usr/bin:/bin"
    output = run("bash", "-ec", aliases + "".join(commands), cwd=tmp_path, PATH=path).stdout
    assert "18 passed" in output
    assert output.endswith("tensor([0.7311])\n")
    (wheel,) = tmp_path.glob("my-kernels/dist/*+cu129-*")
    assert sum(name.endswith(".so") for name in zipfile.ZipFile(wheel).namelist()) == 5

    isolated = *pip, "wheel", "--no-deps", "-Ccuda=12.9", "-Carch=sm80", "-w"
    run(
        *isolated, tmp_path / "by-link", "--find-links", tmp_path / "links", tmp_path / "my-kernels"
    )
    run(
        python,
        "-m",
        "llmkern",
        "init",
        "by-url",
        f"--llmkern-url=git+{checkout.as_uri()}",
        cwd=tmp_path,
    )
    run(*isolated, tmp_path / "by-url/dist", tmp_path / "by-url")
    assert list(tmp_path.glob("by-link/my_kernels-*+cu129.sm80-*"))
    assert list(tmp_path.glob("by-url/dist/by_url-*+cu129.sm80-*"))
