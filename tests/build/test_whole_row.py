"""llmkern's own kernels for five SMs, in one wheel."""

import json
import sys
import zipfile

import pytest

from support import REPOSITORY, build_sample, run, run_llmkern
from support.machines import A100, B200, H100, RTX_5090

LOAD_BESIDE_THE_SAMPLE = """
from llmkern._C import kernels
from sample._C import kernels as sample
for device, kernel in enumerate(["fa2", "scaled_mm_fp8", "fa3", "scaled_mm_fp8", "scaled_mm_int8"]):
    print(kernels._loader.library(kernel, device).path.name)
print(*sorted(sample._loader.library("scale", 0).ops))
"""


@pytest.mark.full
def test_a_whole_row_is_small_passes_audit_and_loads_beside_another_project(
    tmp_path, driver, sample_wheel
):
    wheel = build_sample(tmp_path / "dist", "--cuda", "12.9", project=REPOSITORY)
    assert wheel.stat().st_size < 40e6
    report = json.loads(run_llmkern("audit", wheel, "--json").stdout)
    assert report["findings"] == []
    targets = {target for library in report["libraries"] for target in library["sass"]}
    assert targets == {"sm_80", "sm_89", "sm_90a", "sm_100f", "sm_120f"}

    for each in (wheel, sample_wheel):
        zipfile.ZipFile(each).extractall(tmp_path / "site")
    driver(A100, "89 NVIDIA L4", H100, B200, RTX_5090)
    # -S keeps an editable install of llmkern from coming first.
    path = ":".join([str(tmp_path / "site"), *filter(None, sys.path)])
    *loaded, sample_ops = run(
        sys.executable, "-S", "-c", LOAD_BESIDE_THE_SAMPLE, cwd=tmp_path, PYTHONPATH=path
    ).stdout.splitlines()
    assert loaded == [f"cu129-sm{sm}.so" for sm in (80, 89, 90, 100, 120)]
    assert sample_ops == "scale scale_twice"
