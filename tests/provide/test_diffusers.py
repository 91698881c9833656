import sys
from pathlib import Path

import pytest

from support import run
from support.stand_in import stand_in  # noqa: F401


@pytest.mark.full
def test_diffusers_turns_its_flash_backends_on(tmp_path, request):
    install = sys.executable, "-m", "pip", "install", "--no-compile", "--target", tmp_path
    run(*install, "--no-deps", "diffusers==0.44.0")
    run(*install, "importlib-metadata", "requests")
    paths = f"{request.getfixturevalue('stand_in')}:{tmp_path}"
    program = Path(__file__).with_name("diffusers_user.py")
    run(sys.executable, program, PYTHONPATH=paths, HF_HUB_OFFLINE=1)
