"""What speed depends on, as far as the machine code shows it."""

import re

import pytest

from llmkern.sim.ptx.module import demangle
from support.machine_code import Compiled, instructions

FAMILIES = {"fa2": "fa2_kernel", "paged_attention": "decode_kernel"}
TRAINING = {"attention_backward": "backward_kernel", "fa2_extras": "fa2_kernel"}


@pytest.fixture
def cuobjdump(variant, family):
    return Compiled.of(variant, family).cuobjdump


def main_loop(sass):
    """The instructions of the smallest loop that holds every product and a barrier."""
    code = instructions(sass)
    products = [address for address, text in code if "HMMA" in text]
    loops = [
        [text for address, text in code if int(branch[1], 16) <= address <= end]
        for end, last in code
        if (branch := re.search(r"BRA.* 0x([0-9a-f]+)", last))
        and int(branch[1], 16) <= products[0] < products[-1] <= end
    ]
    return min((loop for loop in loops if any("BAR.SYNC" in text for text in loop)), key=len)


def kernels(cuobjdump, family):
    """For each attention kernel, by its mangled name, the bytes of its stack."""
    found = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", cuobjdump("-res-usage"))
    return {name: int(stack) for name, stack in found if (FAMILIES | TRAINING)[family] in name}


@pytest.mark.parametrize("family", TRAINING)
@pytest.mark.parametrize(
    "variant",
    [
        "cu129-sm80",
        "cu129-sm90",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("cu129-sm120", "cu122-sm80")),
    ],
)
def test_no_main_loop_of_training_spills(cuobjdump, family):
    test_no_main_loop_spills(cuobjdump, family)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "variant",
    [
        *(f"cu129-sm{sm}" for sm in (80, 89, 90, 100, 120)),
        *(pytest.param(name, marks=pytest.mark.full) for name in ("cu122-sm80", "cu130-sm120")),
    ],
)
def test_no_main_loop_spills(cuobjdump, family):
    stacks = kernels(cuobjdump, family)
    assert stacks
    for name in (name for name, stack in stacks.items() if stack):
        loop = main_loop(cuobjdump("-sass", "-fun", name))
        assert not [text for text in loop if re.search(r"\b(LDL|STL)\b", text)], name


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("variant", ["cu129-sm80"])
def test_main_loops_load_keys_asynchronously_in_16_bytes(cuobjdump, family):
    config = "Config<llmkern::Half, llmkern::Half, 128"
    name = next(name for name in kernels(cuobjdump, family) if config in demangle(name))
    loop = main_loop(cuobjdump("-sass", "-fun", name))
    copies = [text for text in loop if "LDGSTS" in text]
    assert 0 < len(copies) <= 2 * 64 * 128 * 2 // (128 * 16)  # Two tiles, by 128 threads.
    assert all("BYPASS" in text and ".128" in text for text in copies)
    assert sum("BAR.SYNC" in text for text in loop) <= 2
