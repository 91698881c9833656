"""llmkern's cibuildwheel settings and `ci/cibuildwheel`, applied to the sample project."""

import re

import pytest

from llmkern.ship.wheelfile import WheelFile
from llmkern.toolchain import cache
from support import REPOSITORY, build_sample, copy_sample, edit, run
from support.docker import make_manylinux


def test_a_run_builds_one_wheel_and_not_one_for_each_python():
    listed = run("cibuildwheel", "--platform=linux", "--print-build-identifiers", cwd=REPOSITORY)
    assert len(listed.stdout.split()) == 1


@pytest.mark.full
def test_each_cuda_version_gives_the_wheel_that_llmkern_build_gives(
    engine, llmkern_wheel, tmp_path
):
    project = copy_sample(tmp_path / "sample")
    ours = (REPOSITORY / "pyproject.toml").read_text()
    settings = re.search(r"^\[tool\.cibuildwheel\]\n(.+\n)+", ours, re.M)[0]
    pin = f"llmkern=={WheelFile.read(llmkern_wheel).version}"
    edit(project / "pyproject.toml", "requires = []", f'requires = ["{pin}"]')
    edit(project / "pyproject.toml", "[project]", f"{settings}\n[project]")
    expected = [
        build_sample(tmp_path / cuda, "--cuda", cuda, "--arch", "sm80", project=project)
        for cuda in ("12.2", "12.9")
    ]

    # The host's toolchains stand in for a download. They work only at their own path.
    toolchains = cache.folder("toolchains")
    options = (
        f"--volume={toolchains}:{toolchains}:ro",
        f"--env=LLMKERN_CACHE_DIR={cache.root()}",
        f"--volume={llmkern_wheel.parent}:/wheels:ro",
        "--env=PIP_FIND_LINKS=/wheels",
    )
    run(
        *(REPOSITORY / "ci/cibuildwheel", "--cuda", "12.2,12.9", "--arch", "sm80"),
        cwd=project,
        CIBW_TEST_SKIP="*",  # The sample's wheel does not bring the llmkern that would audit it.
        **make_manylinux(*options),
    )
    built = sorted((project / "wheelhouse").iterdir())
    assert [wheel.name for wheel in built] == [wheel.name for wheel in expected]
    assert [wheel.read_bytes() for wheel in built] == [wheel.read_bytes() for wheel in expected]
