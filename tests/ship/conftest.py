import os
import sys
from pathlib import Path

import pytest

from llmkern.build.matrix_builder import MatrixBuilder
from llmkern.build.wheel import build_wheel
from llmkern.project.project import Project
from support import REPOSITORY
from support.docker import engine, registry  # noqa: F401
from support.machines import driver, sample_wheel  # noqa: F401


@pytest.fixture(scope="session")
def llmkern_wheel(tmp_path_factory):
    """llmkern without kernels."""
    return build_wheel(
        MatrixBuilder(Project.at(REPOSITORY)), (), tmp_path_factory.mktemp("llmkern")
    )


@pytest.fixture(autouse=True)
def llmkern_on_path(tmp_path_factory, monkeypatch):
    """The scripts in ci/ run `llmkern`, which must be the one under test."""
    command = tmp_path_factory.mktemp("bin") / "llmkern"
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m llmkern "$@"\n')
    command.chmod(0o755)
    folders = command.parent, Path(sys.executable).parent
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)), prepend=os.pathsep)
