"""How many instructions the backward kernel's main loop spends on each product."""

import re

import pytest

from llmkern.sim.ptx.module import demangle
from support.machine_code import Compiled, instructions

# The same count for the flash-attn 2 that torch 2.6.0 ships for sm90: the length of its main loop
# over its products, in the shortest of its bf16 kernels, which has no mask and no dropout.
FLASH_ATTN = {64: 1352 / 320, 128: 1007 / 320, 256: 1026 / 320}
TILES = {64: 0, 128: 3, 256: 7}  # Their places in the table of csrc/attention/backward/tiles.h.


def shortest_way(code, start, end):
    """The fewest instructions from one to another, without going back."""
    index = {address: i for i, (address, _) in enumerate(code)}
    ways = {start: 0}
    for i in (i for i in range(start, end) if i in ways):
        text = code[i][1]
        branch = re.search(r"BRA.* 0x([0-9a-f]+)", text)
        targets = [index[int(branch[1], 16)]] if branch else []
        for target in targets if branch and text.startswith("BRA 0x") else [*targets, i + 1]:
            ways[target] = min(ways.get(target, len(code)), ways[i] + 1)
    return ways[end]


def instructions_for_each_product(sass):
    """On the ways of both warps of a pair round the loop, without mask, softcap or dropout."""
    code = instructions(sass)

    def first(opcode):
        return next(i for i, (_, text) in enumerate(code) if opcode in text)

    products = [i for i, (_, text) in enumerate(code) if "HMMA" in text]
    addresses = [address for address, _ in code]
    start, end = next(
        (addresses.index(int(branch[1], 16)), i)
        for i in range(products[-1], len(code))
        if (branch := re.search(r"BRA.* 0x([0-9a-f]+)", code[i][1]))
        and int(branch[1], 16) <= addresses[products[0]]
    )
    total = sum(
        shortest_way(code, start, through) + shortest_way(code, through, end) + 1
        for through in (first("MUFU.EX2"), first("STSM"))
    )
    return total / (2 * len(products))


@pytest.mark.parametrize("dim", FLASH_ATTN)
def test_the_main_loop_has_fewer_instructions_for_each_product_than_flash_attns(dim):
    cuobjdump = Compiled.of("cu129-sm90", "attention_backward").cuobjdump
    names = re.findall(r"Function (\S+):", cuobjdump("-res-usage"))
    (name,) = (n for n in names if f"Config<llmkern::BFloat16, {TILES[dim]}>" in demangle(n))
    assert instructions_for_each_product(cuobjdump("-sass", "-fun", name)) <= FLASH_ATTN[dim]
