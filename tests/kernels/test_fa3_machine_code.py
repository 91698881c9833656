"""What ptxas made of FA3. The simulator runs PTX, so it sees none of this."""

import re
from functools import cache
from itertools import groupby

import pytest

from llmkern.sim.ptx.module import demangle
from support.machine_code import Compiled

pytestmark = pytest.mark.parametrize(
    "variant",
    [
        "cu129-sm90",
        *(pytest.param(f"cu{cuda}-sm90", marks=pytest.mark.full) for cuda in (124, 130)),
    ],
)


@cache
def compiled(variant):
    return Compiled.of(variant, "fa3")


@cache
def kernels(variant):
    return compiled(variant).kernels()


def main_loop(code):
    """The instructions of the smallest loop that holds products."""
    products = [address for address, text in code if "HGMMA" in text]
    loops = [
        range(int(branch[1], 16), end + 1)
        for end, text in code
        if (branch := re.match(r"@.*BRA.* 0x([0-9a-f]+)", text))
    ]
    loop = min((loop for loop in loops if any(at in loop for at in products)), key=len)
    return [text for address, text in code if address in loop]


def registers(text):
    """Those that an instruction names, with the rest of a product's results and weights."""
    numbers = [int(number) for number in re.findall(r"\bR(\d+)", text)]
    named = set(numbers)
    if product := re.search(r"HGMMA\.64x(\d+)x16\S* R\d+, (R)?", text):
        named.update(range(numbers[0], numbers[0] + int(product[1]) // 2))
        named.update(range(numbers[1], numbers[1] + 4) if product[2] else ())
    return named


def test_ptxas_neither_serialises_products_nor_adds_waits_nor_ignores_setmaxnreg(variant):
    assert not re.findall(r"\(C75\d\d\).*", compiled(variant).messages)


def test_no_kernel_spills_and_each_starts_with_the_registers_that_it_deals_out(variant):
    """If it started with fewer, its consumers would wait for theirs for ever."""
    usage = compiled(variant).cuobjdump("-res-usage")
    for name, code in kernels(variant).items():
        at_launch, stack = map(int, re.search(rf"{name}:\s+REG:(\d+) STACK:(\d+)", usage).groups())
        settings = [int(text.split()[-1], 16) for _, text in code if "USETMAXREG" in text]
        producer, consumer = sorted(settings)
        consumers = int(re.search(r"Config<[\w:]+, \d+, (\d)", demangle(name))[1])
        assert stack == 0, name
        assert producer + consumers * consumer <= (1 + consumers) * at_launch <= 512, name


def test_keys_come_by_tma(variant):
    for name, code in kernels(variant).items():
        assert any("UTMALDG" in text for _, text in code), name


def test_the_softmax_runs_while_values_are_multiplied(variant):
    for name, code in kernels(variant).items():
        loop = main_loop(code)
        events = re.findall(r"HGMMA|DEPBAR\.LE gsb0, 0x\d|MUFU\.EX2", "\n".join(loop))
        runs = [(event, len(list(run))) for event, run in groupby(events)]
        order = ["HGMMA", "DEPBAR.LE gsb0, 0x1", "MUFU.EX2", "DEPBAR.LE gsb0, 0x0"]
        assert [event for event, _ in runs[:4]] == order, name
        assert runs[2][1] >= 0.7 * events.count("MUFU.EX2"), name


def test_the_main_loop_keeps_its_descriptors_in_uniform_registers(variant):
    """Otherwise each product waits for up to four moves."""
    for name, code in kernels(variant).items():
        loop = main_loop(code)
        assert sum("R2UR" in text for text in loop) < sum("HGMMA" in text for text in loop), name


def test_no_instruction_touches_the_registers_of_a_running_product(variant):
    """Some releases of ptxas do, after a wait that leaves a product running."""
    for name, code in kernels(variant).items():
        running = [set()]  # For each commit, and last for the products since.
        for _, text in code:
            if "HGMMA" in text:
                running[-1] |= registers(text)
                running += [set()] * ("gsb0" in text)
            elif wait := re.search(r"DEPBAR\.LE gsb0, 0x(\d)", text):
                running = running[-1 - int(wait[1]) :]
            elif any(running):
                assert not registers(text) & set().union(*running), f"{text} in {name}"
