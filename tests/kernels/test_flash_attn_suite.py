"""A seeded sample of flash-attn's own tests, from its sdist, with llmkern's functions in its place.

Only their device and their batch size are changed.
"""

import re
import runpy
import sys
from math import prod
from random import Random
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

import llmkern
from llmkern.toolchain import package_index

pytestmark = pytest.mark.full

TESTS = [
    "qkvpacked",
    "varlen_qkvpacked",
    "output",
    "varlen_output",
    "causal",
    "varlen_causal",
    "splitkv",
    "kvcache",
    "bwd_overflow",
    "bwd_transpose",
    "bwd_varlen_overflow",
]
REPEATING_TESTS = ["race_condition", "deterministic", "varlen_deterministic"]
MOST_SIMULATED_SCORES = 128 * 217  # For one head.


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flash-attn") / "source"
    package_index.unpack(package_index.sdists(Requirement("flash-attn==2.8.3"))[0].link, folder)
    return folder


@pytest.fixture
def suite(sdist, place, monkeypatch):
    """The names that their file defines."""
    padding = SimpleNamespace(**runpy.run_path(sdist / "flash_attn/bert_padding.py"))
    modules = {
        "flash_attn": llmkern,
        "flash_attn.bert_padding": padding,
        "flash_attn.layers.rotary": llmkern,
        # llmkern reports each weight against the largest of its whole row.
        "flash_attn.flash_attn_interface": SimpleNamespace(_get_block_size_n=lambda *_: 1 << 30),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)

    text = (sdist / "tests/test_flash_attn.py").read_text()
    if place.gpu:
        text = text.replace('torch.cuda.get_device_capability("cuda")', str(divmod(place.sm, 10)))
        text = re.sub(r"batch_size = \d+", "batch_size = 1", text.replace('"cuda"', '"cpu"'))
    exec(compile(text, "test_flash_attn.py", "exec"), names := {})
    return names


def draw(test, random):
    """One of the combinations of its parameters."""
    parameters = {}
    for mark in test.pytestmark:
        names, value = re.split(", ?", mark.args[0]), random.choice(mark.args[1])
        parameters |= zip(names, value if len(names) > 1 else [value], strict=True)
    return parameters


@pytest.mark.places("sm80", "sm90", "sm120", "gpu", kernel="attention_backward")
@pytest.mark.parametrize(
    "name", [*TESTS, *(pytest.param(n, marks=pytest.mark.hardware) for n in REPEATING_TESTS)]
)
@pytest.mark.parametrize("seed", range(2))
def test_a_sample_of_flash_attns_tests_passes(place, suite, name, seed):
    test, random = suite[f"test_flash_attn_{name}"], Random(f"{name} {place.name} {seed}")
    for _ in range(1000):
        parameters = draw(test, random)
        lengths = (parameters.get(f"seqlen_{x}", parameters.get("seqlen", 1)) for x in "qk")
        if place.gpu and prod(lengths) > MOST_SIMULATED_SCORES:
            continue
        print(parameters)
        try:
            return test(**parameters)
        except pytest.skip.Exception:  # A combination that flash-attn itself lacks.
            continue
    pytest.fail("No combination of its parameters is small enough.")
