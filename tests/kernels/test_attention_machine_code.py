"""What the speed of the mma.sync kernels depends on, as far as the machine code shows it."""

import re

import pytest

from llmkern.audit.loops import find_loops
from support.machine_code import WHEELS, kernels, leeway, listings, on_variants

QUICK = "cu129-sm80", "cu129-sm90"
OTHER_SMS = "cu129-sm89", "cu129-sm100", "cu129-sm120"

# For each MiFLOP of a warp, the fewest instructions and the lowest sum of stall counts among vLLM
# 0.36.0's FA2 kernels for sm80 without options. benchmarks/hot_loops.py counts them.
# The second table is for its smallest tiles of 64 rows.
VLLM = {64: (1145, 3055), 96: (956, 2898), 128: (859, 2732), 192: (816, 2622), 256: (753, 2524)}
NARROW = {64: (1226, 3522), 96: (1090, 3333), 128: (968, 2898), 192: (836, 2681), 256: (772, 2588)}

# The same for the backward pass of the flash-attn 2 in torch 2.6.0, for sm90: the length of its
# main loop over its products, in the shortest of its bf16 kernels, which has no mask or dropout.
FLASH_ATTN = {64: 1352 / 320, 128: 1007 / 320, 256: 1026 / 320}
BACKWARD_TILES = {64: 0, 128: 3, 256: 7}  # Their places in csrc/attention/backward/tiles.h.


def assert_no_main_loop_spills(variant, family, pattern):
    """One load among a hundred instructions is not worth stopping a release for."""
    spilling = [kernel for kernel in kernels(variant, family, pattern) if kernel.spills]
    for each in listings(spilling):
        loop = each.main_loop
        assert loop.kinds.get("local", 0) <= (len(loop.path) / 100 if WHEELS else 0), (
            each.kernel.name
        )


@on_variants("fa2", *QUICK, full=[*OTHER_SMS, "cu122-sm80", "cu130-sm120"])
def test_fa2s_main_loops_do_not_spill(variant):
    assert_no_main_loop_spills(variant, "fa2", "fa2_kernel.*NoExtras")


@on_variants("paged_attention", *QUICK, full=[*OTHER_SMS, "cu122-sm80", "cu130-sm120"])
def test_the_main_loops_of_decode_do_not_spill(variant):
    assert_no_main_loop_spills(variant, "paged_attention", "decode_kernel")


@on_variants("fa2_extras", "cu129-sm80", full=["cu129-sm90", "cu122-sm80", "cu129-sm120"])
def test_the_main_loops_of_training_do_not_spill(variant):
    assert_no_main_loop_spills(variant, "fa2_extras", "fa2_kernel.*ExtrasConfig")
    assert_no_main_loop_spills(variant, "attention_backward", "backward_kernel")


@on_variants("fa2", "cu129-sm80", full=["cu122-sm80"], sms=[80])
def test_fa2s_plain_loop_is_no_longer_than_vllms(variant):
    pattern = r"Config<llmkern::(\w+), llmkern::\1, (?P<dim>\d+), (?P<wide>\w+)>.*NoExtras"
    for each in listings(kernels(variant, "fa2", pattern)):
        tile = re.search(pattern, each.kernel.name)
        if bounds := (VLLM if tile["wide"] == "true" else NARROW).get(int(tile["dim"])):
            loop = each.main_loop
            assert loop.per_miflop(len(loop.path)) <= bounds[0] * leeway(variant), each.kernel.name
            assert loop.per_miflop(loop.stalls) <= bounds[1] * leeway(variant), each.kernel.name


@on_variants("fa2", "cu129-sm80", full=["cu122-sm80"], sms=[80])
def test_fa2_multiplies_while_each_tile_is_on_its_way(variant):
    """ptxas may move products past a barrier, and then nothing hides the wait for a copy."""
    for each in listings(
        kernels(variant, "fa2", r"Config<llmkern::(\w+), llmkern::\1, .*NoExtras")
    ):
        loop = each.main_loop
        barriers = [n for n, i in enumerate(loop.path) if i.opcode.startswith("BAR.SYNC")]
        between = sum(i.kind == "tensor" for i in loop.path[barriers[0] : barriers[1]])
        assert 0.4 < between / loop.kinds["tensor"] < 0.6, each.kernel.name


@on_variants("fa2", "cu129-sm80")
@pytest.mark.parametrize(
    ("family", "kernel"),
    [("fa2", "fa2_kernel<[\\w:]+"), ("paged_attention", "decode_kernel<[\\w:]+")],
)
def test_main_loops_load_keys_asynchronously_in_16_bytes(variant, family, kernel):
    pattern = f"{kernel}::Config<llmkern::Half, llmkern::Half, 128"
    for each in listings(kernels(variant, family, pattern)):
        loop = next(loop for loop in find_loops(each.code) if "copy" in loop.kinds)
        copies = [i.opcode for i in loop.path if i.kind == "copy"]
        assert loop.flops
        assert len(copies) <= 2 * 64 * 128 * 2 // (128 * 16)  # Two tiles, by 128 threads.
        assert all("BYPASS" in opcode and ".128" in opcode for opcode in copies)
        assert sum(i.opcode.startswith("BAR.SYNC") for i in loop.path) <= 2


@on_variants("attention_backward", full=["cu129-sm90"], sms=[90])
@pytest.mark.parametrize("dim", FLASH_ATTN)
def test_the_backward_loop_has_fewer_instructions_for_each_product_than_flash_attns(variant, dim):
    """On the ways of both warps of a pair, without mask, softcap or dropout."""
    pattern = f"backward_kernel.*Config<llmkern::BFloat16, {BACKWARD_TILES[dim]}>"
    for each in listings(kernels(variant, "attention_backward", pattern)):
        ways = find_loops(each.code, "EX2", avoid="STSM")[0], find_loops(each.code, avoid="EX2")[0]
        assert all("convert" in way.kinds for way in ways)
        products = sum(way.kinds["tensor"] for way in ways)
        assert sum(len(way.path) for way in ways) / products <= FLASH_ATTN[dim]
