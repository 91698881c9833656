"""The linker on paper, held against the real dynamic loader."""

import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmkern.audit.linkage import Linkage
from llmkern.audit.linker import Linker, missing_from_torch
from llmkern.audit.manylinux import Promise, oldest_tag
from support import run
from support.machines import c_library

LOAD = """
import ctypes, sys
try:
    print(ctypes.CDLL(sys.argv[1]).top())
except OSError:
    print("fails")
"""
PLACES = "ab"
TAGS = {"rpath": "--disable-new-dtags", "runpath": "--enable-new-dtags"}
SEARCHES = [None, *((tag, place) for tag in TAGS for place in PLACES)]


def searching(search):
    return [f"-Wl,{TAGS[search[0]]},-rpath,$ORIGIN/../{search[1]}"] if search else []


@pytest.fixture(scope="module")
def chains(tmp_path_factory):
    """top needs middle, which needs leaf. The leaf in `a` is whole, and that in `b` is too old."""
    folder = tmp_path_factory.mktemp("chains")
    leaf = c_library(folder / "a/libleaf.so", "int leaf(void) { return 7; }")
    c_library(folder / "b/libleaf.so", "int older;")
    for m, middles in enumerate(SEARCHES):
        source = "int leaf(void); int middle(void) { return leaf(); }"
        options = f"-L{leaf.parent}", "-lleaf", *searching(middles)
        middle = c_library(folder / f"m{m}/libmiddle.so", source, *options)
        for t, tops in enumerate(SEARCHES):
            source = "int middle(void); int top(void) { return middle(); }"
            c_library(folder / f"m{m}/top{t}.so", source, middle, *searching(tops))
    return folder


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    middle=st.integers(0, len(SEARCHES) - 1),
    top=st.integers(0, len(SEARCHES) - 1),
    places=st.lists(st.sampled_from(PLACES), unique=True),
)
def test_a_library_loads_on_paper_exactly_if_it_loads_in_fact(chains, middle, top, places):
    library, folders = chains / f"m{middle}/top{top}.so", [str(chains / p) for p in places]
    real = run(sys.executable, "-IS", "-c", LOAD, library, LD_LIBRARY_PATH=":".join(folders))
    assert bool(Linker(folders).resolve(library).unmet) == (real.stdout == "fails\n")


def test_a_version_that_a_library_lacks_is_named_with_that_library(tmp_path):
    for name, version in (("new", "V_2"), ("old", "V_1")):
        (tmp_path / "script").write_text(f"{version} {{ global: *; }};")
        options = f"-Wl,--version-script={tmp_path / 'script'},-soname,libv.so"
        c_library(tmp_path / name / "libv.so", "int v;", options)
    user = c_library(tmp_path / "user.so", "extern int v; int* p = &v;", tmp_path / "new/libv.so")
    assert Linker([str(tmp_path / "new")]).resolve(user).unmet == ()
    (unmet,) = Linker([str(tmp_path / "old")]).resolve(user).unmet
    assert (unmet.name, unmet.supplier.path) == ("V_2", tmp_path / "old/libv.so")


def test_only_the_symbols_that_the_real_torch_lacks_are_missing_from_it(tmp_path):
    import torch

    lacks = "_ZN3c105ErrorC2ENS_14SourceLocationESs"
    has = "_ZN3c1019UndefinedTensorImpl10_singletonE"
    names = has, lacks, "PyLong_FromLong", "cudaMalloc"
    source = "".join(f"extern char {name}; void* p{n} = &{name};" for n, name in enumerate(names))
    library = c_library(tmp_path / "ext.so", source)
    assert missing_from_torch([library], Path(torch.__file__).parent) == {library: [lacks]}


def test_the_oldest_tag_follows_glibc_and_libstdcxx(tmp_path):
    def needing(library, version):
        (tmp_path / "script").write_text(f"{version} {{ global: *; }};")
        options = f"-Wl,--version-script={tmp_path / 'script'},-soname,{library}"
        system = c_library(tmp_path / "system.so", "int v;", options)
        return Linkage.read(c_library(tmp_path / "a.so", "extern int v; int* p = &v;", system))

    assert oldest_tag([needing("libm.so.6", "GLIBC_2.3")]) == "manylinux_2_17_x86_64"
    assert oldest_tag([needing("libm.so.6", "GLIBC_2.27")]) == "manylinux_2_27_x86_64"
    assert oldest_tag([needing("libstdc++.so.6", "GLIBCXX_3.4.30")]) == "manylinux_2_35_x86_64"
    assert oldest_tag([needing("libstdc++.so.6", "GLIBCXX_9.9")]) == "linux_x86_64"
    assert oldest_tag([needing("libown.so", "GLIBCXX_9.9")]) == "manylinux_2_17_x86_64"


def test_a_tag_promises_the_same_by_either_of_its_names():
    old, new = Promise.of("manylinux2014_aarch64"), Promise.of("manylinux_2_17_aarch64")
    assert (old.glibc, old.processor) == (new.glibc, new.processor) == ("2.17", "aarch64")
    assert Promise.of("linux_x86_64") is None
