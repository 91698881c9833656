"""The stand-in for flash-attn, unpacked from its real wheel."""

import sys
import zipfile

import pytest

from llmkern.provide.wheel import write_wheel


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """Its folder, which is on the import path for this module's tests."""
    folder = tmp_path_factory.mktemp("stand-in")
    with zipfile.ZipFile(write_wheel(folder)) as wheel:
        wheel.extractall(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(sys, "meta_path", list(sys.meta_path))
        _forget()
        yield folder
        _forget()


def _forget():
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]
