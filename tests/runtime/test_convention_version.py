import pytest

from llmkern.errors import InstallError
from llmkern.runtime.library import CONVENTION, Library
from support.machines import c_library

ENTRY_POINTS = """
const char* llmkern_op_name(int index) { return index ? 0 : "only"; }
const char* llmkern_message() { return ""; }
long llmkern_call() { return 0; }
"""


def test_a_built_library_exports_the_loaders_version(site):
    assert Library(site / "sample/_C/cu129-sm80.so").handle.llmkern_convention() == CONVENTION


def test_a_library_that_exports_no_version_has_the_first(tmp_path):
    assert list(Library(c_library(tmp_path / "first.so", ENTRY_POINTS)).ops) == ["only"]


def test_another_version_is_refused_before_any_other_symbol_is_needed(tmp_path):
    path = c_library(tmp_path / "later.so", "int llmkern_convention() { return 2; }")
    with pytest.raises(InstallError, match=r"(?s)version 2 of the calling.*Fix: Rebuild") as raised:
        Library(path)
    assert raised.value.code == "stale-build"
