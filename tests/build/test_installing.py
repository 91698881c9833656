"""Where `--install` goes, and the command that is printed in its place."""

import shlex
import sys
import venv
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from llmkern.build import install
from llmkern.errors import RequestError
from llmkern.runtime.torch_builds import OLDEST_TORCH
from llmkern.toolchain.toml_file import read_toml
from support import REPOSITORY, run
from support.wheels import tiny_wheel


def environment(folder):
    venv.create(folder, symlinks=True)
    return folder


def answer_of(prefix):
    return run(prefix / "bin/python", "-Bc", "import sample; print(sample.A)", cwd="/").stdout


@pytest.fixture(autouse=True)
def _nothing_is_active(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "UV_PROJECT_ENVIRONMENT"):
        monkeypatch.delenv(name, raising=False)


def test_a_rebuild_replaces_the_same_version_in_the_active_environment(
    tmp_path, monkeypatch, capsys
):
    active = environment(tmp_path / "active")
    monkeypatch.setenv("VIRTUAL_ENV", str(active))
    for answer in (1, 2):
        install.install(tiny_wheel(tmp_path / f"dist{answer}", "1.0+cpu", code=f"A = {answer}"))
        assert answer_of(active) == f"{answer}\n"
    assert capsys.readouterr().err.endswith(f" into {active}\n")

    command = install.command_for(tiny_wheel(tmp_path / "my dist", "1.0+cpu", code="A = 3"))
    run(sys.executable, "-m", "pip", "--python", active / "bin/python", *shlex.split(command)[1:])
    assert answer_of(active) == "3\n"


def test_condas_base_does_not_take_the_place_of_llmkerns_own_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(environment(tmp_path / "own")))
    monkeypatch.setenv("CONDA_PREFIX", str(environment(tmp_path / "conda")))
    monkeypatch.setenv("CONDA_DEFAULT_ENV", "base")
    assert install.destination() == tmp_path / "own/bin/python"


def test_a_tools_private_environment_is_never_the_destination(tmp_path, monkeypatch):
    (environment(tmp_path / "tool") / "uv-receipt.toml").touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "tool"))
    with pytest.raises(RequestError, match="Activate the environment"):
        install.destination()
    environment(tmp_path / ".venv")
    assert install.destination() == tmp_path / ".venv/bin/python"


def test_in_a_uv_project_the_advice_makes_the_install_last(tmp_path, monkeypatch, capsys):
    tiny_wheel(tmp_path / "links", "1.0", code="A = 'locked'")
    (tmp_path / "pyproject.toml").write_text(
        '[project]\nname = "app"\nversion = "1"\ndependencies = ["sample"]\n'
        '[tool.uv]\nno-index = true\nfind-links = ["links"]\n'
    )
    uv_run = "uv", "run", "python", "-Bc", "import sample; print(sample.A)"
    monkeypatch.setenv("UV_PYTHON", sys.executable)
    assert run(*uv_run).stdout == "locked\n"
    monkeypatch.delenv("UV_PYTHON")
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / ".venv"))
    install.install(tiny_wheel(tmp_path / "dist", "1.1+cpu", code="A = 'built'"))
    advice = capsys.readouterr().err
    assert "`uv run` or `uv sync` can undo" in advice
    run(*shlex.split(advice[advice.index("uv add") :]))
    assert run(*uv_run).stdout == "built\n"


def test_no_extra_but_an_engines_makes_pip_replace_torch():
    """Whatever an extra brings must be content with the oldest torch that the ops accept."""
    project = read_toml(REPOSITORY / "pyproject.toml")["project"]
    extras = (e for name, e in project["optional-dependencies"].items() if "vllm" not in name)
    direct = [Requirement(line) for lines in (project["dependencies"], *extras) for line in lines]
    assert not [r for r in direct if r.name == "torch" and r.specifier]
    installed = (found for r in direct for found in metadata.distributions(name=r.name))
    for indirect in (Requirement(line) for found in installed for line in found.requires or ()):
        if indirect.name == "torch" and not indirect.marker:
            assert OLDEST_TORCH in indirect.specifier
