"""The attention functions as their callers see them: signatures, results and the kernel chosen."""

import inspect
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import llmkern
from support.attention import Case, Data, on

OPTIONS = "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0"
TRAINING = (
    f"dropout_p=0.0, {OPTIONS}, alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
FLASH_ATTN = {
    "flash_attn_func": f"q, k, v, {TRAINING}",
    "flash_attn_varlen_func": "q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, "
    f"{TRAINING}, block_table=None",
    "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, "
    "rotary_sin=None, cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, "
    f"block_table=None, {OPTIONS}, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False",
    "apply_rotary_emb": "x, cos, sin, interleaved=False, inplace=False, seqlen_offsets=0, "
    "cu_seqlens=None, max_seqlen=None",
}


@pytest.mark.parametrize("name", FLASH_ATTN)
def test_positional_parameters_are_flash_attns(name):
    parameters = inspect.signature(getattr(llmkern, name)).parameters.values()
    positional = [p.replace(annotation=p.empty) for p in parameters if p.kind != p.KEYWORD_ONLY]
    assert ", ".join(map(str, positional)) == FLASH_ATTN[name]


def test_return_attn_probs_gives_flash_attns_three_results(place):
    data = Data(Case((5,), (9,)))
    function, arguments = data.call()
    del arguments["return_softmax_lse"]
    out, lse, dropout_mask = function(**on(place.device, arguments), return_attn_probs=True)
    data.assert_accurate(out, lse)
    assert dropout_mask.numel() == 0
    assert torch.equal(function(**on(place.device, arguments)), out)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-6), (torch.float64, 1e-14)])
def test_the_cpu_path_keeps_the_precision_of_wider_floats(dtype, error):
    data = Data(Case((70, 1), (90, 33), "paged", heads=4, dtype=dtype, causal=True, sinks=True))
    with torch.autocast("cpu"):
        out, _ = data.run("cpu")
    torch.testing.assert_close(out.double(), data.reference(torch.float64)[0], rtol=0, atol=error)


def test_the_cpu_path_is_accurate_when_it_takes_queries_a_few_at_a_time():
    case = Case(
        (700,), (600,), heads=16, dim=8, causal=True, window=(400, 0), sparse=64, alibi=True
    )
    case.check("cpu")


def test_the_cpu_paths_memory_does_not_grow_with_the_square_of_the_length():
    script = """
import re, torch, llmkern
def peak_after(tokens):
    x = torch.ones(1, tokens, 1, 8)
    llmkern.flash_attn_func(x, x, x)
    # ru_maxrss would begin at the peak of the parent, which may hide all growth.
    return int(re.search(r"VmHWM:(.*)kB", open("/proc/self/status").read())[1])
small = peak_after(2048)
print(peak_after(12_000) - small)
"""
    growth_kib = int(subprocess.check_output([sys.executable, "-c", script]))
    assert growth_kib * 1024 < 12_000**2  # A quarter of the scores.


PREFILL = Case((100,), (100,), heads=4)


@pytest.mark.places("sm80")
@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        (PREFILL, ("fa2",)),
        (replace(PREFILL, queries=(1,)), ("decode",)),
        (Case((8, 8), (900, 300), "paged-cache", heads=8), ("decode",)),
        (Case((100,), (3000,), heads=2), ("decode",)),
        (Case((100, 1), (100, 500), "paged"), ("fa2", "decode")),
        (Case((64, 9), (64, 9), "varlen", kv_heads=2), ("fa2",)),
        (replace(PREFILL, options={"num_splits": 2}), ("decode",)),
        (replace(PREFILL, queries=(1,), options={"backend": "fa2"}), ("fa2",)),
    ],
    ids=["prefill", "decode", "speculative", "chunk", "mixed", "windows", "splits", "asked-for"],
)
def test_a_call_gets_the_kernels_that_explain_attention_names(place, case, kernels):
    place.gpu.execute = False
    function, arguments = Data(case).call()
    choice = llmkern.explain_attention(function, **arguments)
    assert choice.kernels == kernels
    assert choice.reason in str(choice)
    assert not place.gpu.launches

    function(**arguments)
    launched = [launch.kernel for launch in place.gpu.launches if "merge" not in launch.kernel]
    assert all(f"{name}_kernel" in kernel for name, kernel in zip(kernels, launched, strict=True))


def test_explaining_a_call_appends_nothing():
    x, cache = torch.ones(1, 1, 1, 8), torch.zeros(1, 4, 1, 8)
    choice = llmkern.explain_attention(
        llmkern.flash_attn_with_kvcache, x, cache, cache, x, x, cache_seqlens=0
    )
    assert choice.kernels == ("torch",)
    assert not cache.any()


@pytest.mark.parametrize("layout", ["dense", "paged", "cache", "decode"])
@pytest.mark.parametrize("dim", [3, 59, 111])
def test_a_head_may_have_any_size(place, layout, dim):
    Case((1, 1) if layout == "decode" else (20, 20), (33, 70), layout, dim=dim).check(place.device)


def test_a_window_may_be_given_in_tensors():
    q, bounds = torch.randn(1, 30, 1, 8), torch.tensor([[5, 2], [9, 0]])
    for window in bounds:
        expected = llmkern.flash_attn_func(q, q, q, window_size=tuple(window.tolist()))
        for given in window, tuple(window):
            assert torch.equal(llmkern.flash_attn_func(q, q, q, window_size=given), expected)
