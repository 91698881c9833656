"""A kernel that starts while the one before it ends must wait before it touches global memory.

ptxas may move a read-only load above that wait, which the simulator would not see.
"""

import re

import pytest

from support.machine_code import Compiled

FAMILIES = "fa3", "paged_attention", "rotary", "quantize", "scaled_mm_int8", "scaled_mm_fp8"
VARIANTS = "cu129-sm90", pytest.param("cu130-sm90", marks=pytest.mark.full)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_nothing_is_read_or_written_before_the_previous_kernel_ends(variant, family):
    for name, code in Compiled.of(variant, family).kernels().items():
        if "measure_tensor" not in name:  # The only one that is launched without overlap.
            first = next(t for _, t in code if re.search(r"ACQBULK|LDG|STG|ATOMG|UTMALDG", t))
            assert "ACQBULK" in first, name
