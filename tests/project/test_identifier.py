import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

from llmkern.project.identifier import BuildId, builds_in, label_in, label_of, labelled
from llmkern.runtime.targets import SMS, CudaVersion, Target

BUILDS = st.builds(
    BuildId,
    cuda=st.builds(CudaVersion, st.integers(12, 14), st.integers(0, 9)),
    targets=st.lists(st.sampled_from(list(SMS)).map(Target), max_size=3).map(tuple),
    torch=st.sampled_from([None, "2.8", "2.10"]),
)


def test_a_build_that_needs_one_torch_and_one_python_says_so():
    build = BuildId(CudaVersion(12, 8), (Target(120, "a"),), "2.8", "3.11", "aarch64")
    assert str(build) == "cu128.torch2.8.sm120-cp311-aarch64"
    assert labelled("1.7.0", build.label) == "1.7.0+cu128.torch2.8.sm120"


@settings(derandomize=True)
@given(st.lists(BUILDS, max_size=3), st.sampled_from(["", "+dirty", "+g1a2b.d20270101", "+cpu"]))
def test_a_version_gives_back_the_builds_that_labelled_it(builds, local):
    version = Version(labelled(f"1.0{local}", label_of(builds)))
    assert builds_in(label_in(version.local)) == builds


@pytest.mark.parametrize(
    ("version", "relabelled"),
    [
        ("1.0+cpu.dirty", "1.0+cu130.dirty"),
        ("1.0+cu122.sm80.cu129.g12", "1.0+cu130.g12"),
        ("1.0+cpuinfo", "1.0+cu130.cpuinfo"),
    ],
)
def test_a_new_label_replaces_the_old_and_keeps_the_rest(version, relabelled):
    assert labelled(version, "cu130") == relabelled
