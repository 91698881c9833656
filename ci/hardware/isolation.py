"""The packed folder's conftest.py, which keeps what a hang or a faulting kernel costs small.

Tests run in pytest-xdist's workers. One that hangs, or whose CUDA context a fault has spoilt, is
ended. xdist names the test and starts another worker. The other cases of that test function are
then left out, as they would most likely use up the time in the same way.
"""

import os
import sys
from collections.abc import Generator
from pathlib import Path
from urllib.parse import quote

import pytest
import torch


def _tombstone(test: str) -> Path:
    """A file that all workers see."""
    return Path(os.environ["LLMKERN_LOST_TESTS"], quote(test.partition("[")[0], safe=""))


def pytest_handlecrashitem(crashitem: str) -> None:
    _tombstone(crashitem).write_text(crashitem)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if (tombstone := _tombstone(item.nodeid)).exists():
        pytest.skip(f"not run, since {tombstone.read_text()} hung or faulted")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None]:
    try:
        yield
    finally:
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()  # The other workers share this GPU.
        except RuntimeError as error:
            print(
                f"{item.nodeid} spoilt its CUDA context: {error}", file=sys.__stderr__, flush=True
            )
            os._exit(1)
