import shutil
import zipfile
from pathlib import Path

import pytest

PROJECTS = Path(__file__).with_name("projects")


@pytest.fixture
def sample(tmp_path):
    """Copies one of the sample projects, into a path that needs quoting."""
    return lambda name: Path(shutil.copytree(PROJECTS / name, tmp_path / "my project (v2)"))


@pytest.fixture
def index(tmp_path, monkeypatch):
    """A folder that is pip's only source. Its wheels hold torch's version file alone."""
    (folder := tmp_path / "index").mkdir()
    for version, cuda, pythons in (
        ("2.6.0", "12.4", (311, 312)),
        ("2.8.0", "12.8", (311, 312, 313)),
        ("2.8.1", "12.8", (311, 312, 313)),
        ("2.11.0", "13.0", (311, 312, 313)),
        ("2.16.0", "13.2", (311, 312, 313)),
    ):
        for python in pythons:
            name = f"torch-{version}-cp{python}-cp{python}-manylinux_2_28_x86_64.whl"
            with zipfile.ZipFile(folder / name, "w") as wheel:
                stated = f"__version__ = '{version}'\ncuda: Optional[str] = '{cuda}'\n"
                wheel.writestr("torch/version.py", stated)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)
    monkeypatch.setenv("LLMKERN_CACHE_DIR", str(tmp_path / "cache"))
    return folder
