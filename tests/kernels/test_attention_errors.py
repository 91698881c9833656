"""Bad input is refused before anything runs, in the same words on every path."""

import re

import pytest
import torch

import llmkern
from llmkern.errors import ArgumentError
from support.attention import FP8, ints, on


def half(*shape):
    return torch.zeros(shape, dtype=torch.half)


Q, KV, PAGES, TABLE = half(2, 3, 4, 64), half(2, 5, 2, 64), half(3, 16, 2, 64), ints([[0], [1]])
NEW, COS, LSE = half(2, 1, 2, 64), half(16, 32), torch.zeros(4, 3)
GOOD = {
    "flash_attn_func": {"q": Q, "k": KV, "v": KV},
    "flash_attn_varlen_func": {
        "q": Q[0], "k": KV[0], "v": KV[0], "max_seqlen_q": 3, "max_seqlen_k": 5,
        "cu_seqlens_q": ints([0, 1, 3]), "cu_seqlens_k": ints([0, 1, 5]),
    },
    "flash_attn_with_kvcache": {
        "q": Q, "k_cache": KV, "v_cache": KV, "k": NEW, "v": NEW, "cache_seqlens": 2,
    },
    "paged_attention": {
        "q": Q[:, 0], "k_cache": PAGES, "v_cache": PAGES, "block_table": TABLE,
        "seq_lens": ints([1, 1]),
    },
    "write_kv_cache": {
        "k": KV[0], "v": KV[0], "k_cache": PAGES, "v_cache": PAGES, "slot_mapping": torch.arange(5),
    },
    "apply_rotary_emb": {"x": Q, "cos": COS, "sin": COS},
    "merge_attn_states": {
        "prefix_output": Q[0], "prefix_lse": LSE, "suffix_output": Q[0], "suffix_lse": LSE,
    },
}  # fmt: skip


def with_dim(dim, dtype=torch.half):
    return {
        "q": half(2, 3, 4, dim),
        "k": half(2, 5, 2, dim).to(dtype),
        "v": half(2, 5, 2, dim).to(dtype),
    }


# The first of each one's arguments is that which the error must name.
BAD = {
    "flash_attn_func": [
        {"q": Q[0]},
        {"q": Q.int()},
        {"q": Q.tolist()},
        {"q": half(2, 3, 3, 64)},
        with_dim(0),
        with_dim(264),
        with_dim(72, FP8),
        {"k": KV.bfloat16()},
        {"k": KV[:1], "v": KV[:1]},
        {"k": KV[..., :32], "v": KV[..., :32]},
        {"v": KV[:, :4]},
        {"v": KV.to(FP8)},
        {"dropout_p": 1.0},
        {"dropout_p": -0.1},
        {"dropout_p": 0.1} | with_dim(64, FP8),
        {"attn_mask": torch.ones(5).bool()},
        {"attn_mask": torch.ones(3, 5).int()},
        {"attn_mask": torch.ones(3, 6).bool()},
        {"attn_mask": torch.ones(2, 3, 5).bool()},
        {"softmax_scale": "0.1"},
        {"softcap": -1.0},
        {"window_size": 128},
        {"window_size": (1.5, 0)},
        {"window_size": (-1, -3)},
        {"window_size": (-2, 0), "causal": True},
        {"alibi_slopes": torch.ones(2)},
        {"sinks": torch.ones(2, 4)},
        {"seqused_k": torch.tensor([1, 1])},
        {"bidirectional_ranges": ints([[0, 1]])},
        {"block_mask": torch.ones(4, 1, 1)},
        {"block_mask": torch.ones(2, 1, 1).bool()},
        {"block_mask": torch.ones(4, 1, 0).bool()},
        {"sparse_block_size": 48, "block_mask": torch.ones(1, 1).bool()},
        {"k_scale": 2.0},
        {"v_scale": torch.ones(3)} | with_dim(64, FP8),
        {"out": Q[:1]},
        {"out": Q.float()},
        {"num_splits": -1},
        {"backend": "triton"},
    ],
    "flash_attn_varlen_func": [
        {"q": Q},
        {"cu_seqlens_q": torch.tensor([0, 1, 3])},
        {"cu_seqlens_q": ints([])},
        {"cu_seqlens_k": ints([0, 5])},
        {"cu_seqlens_k": None},
        {"max_seqlen_q": None},
        {"attn_mask": torch.ones(9, 2).bool()},
        {"max_seqlen_k": -1},
        {"max_seqlen_k": ints([5, 5])},
        {"block_table": TABLE, "k": KV, "v": KV},
    ],
    "flash_attn_with_kvcache": [
        {"k_cache": KV[:1], "v_cache": KV[:1]},
        {"k": NEW[:1], "v": NEW[:1]},
        {"v": None},
        {"cache_seqlens": None},
        {"cache_seqlens": 5},
        {"cache_batch_idx": ints([0])},
        {"cache_leftpad": ints([0, 0]), "block_table": TABLE},
        {"rotary_cos": COS},
        {"rotary_cos": COS[:2], "rotary_sin": COS[:2]},
        {"rotary_cos": COS, "rotary_sin": COS, "k": None, "v": None},
    ],
    "paged_attention": [
        {"q": Q},
        {"block_table": TABLE.long()},
        {"block_table": TABLE[:1]},
        {"seq_lens": [1, 1]},
        {"out": Q},
    ],
    "write_kv_cache": [
        {"k_cache": PAGES.bfloat16()},
        {"k_cache": PAGES[:, :, :1], "v_cache": PAGES[:, :, :1]},
        {"slot_mapping": torch.arange(6)},
        {"slot_mapping": torch.zeros(5)},
        {"k_scale": 0.5},
    ],
    "apply_rotary_emb": [
        {"x": Q[0]},
        {"cos": half(16, 40), "sin": half(16, 40)},
        {"cos": COS, "seqlen_offsets": 14},
        {"sin": COS.float()},
        {"seqlen_offsets": ints([1])},
        {"cu_seqlens": ints([0, 2])},
    ],
    "merge_attn_states": [{"prefix_lse": LSE.T}, {"suffix_output": Q}, {"suffix_lse": LSE.half()}],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_argument_is_named_alike_on_every_path(place, name):
    function = getattr(llmkern, name)
    for changes in BAD[name]:
        with pytest.raises(ArgumentError, match=rf"\b{next(iter(changes))}\b"):
            function(**on(place.device, GOOD[name] | changes))
    assert not (place.gpu and place.gpu.launches)
    function(**on(place.device, GOOD[name]))


@pytest.mark.parametrize("name", GOOD)
def test_a_tensor_on_another_device_is_named(place, name):
    arguments = on(place.device, GOOD[name])
    for other in [key for key, value in arguments.items() if torch.is_tensor(value)][1:]:
        with pytest.raises(ArgumentError, match=f"^{other} is on meta"):
            getattr(llmkern, name)(**arguments | {other: arguments[other].to("meta")})


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        ("flash_attn_func", "out", {}),
        ("flash_attn_with_kvcache", "v_cache", {}),
        ("write_kv_cache", "k_cache", {}),
        ("apply_rotary_emb", "x", {"inplace": True}),
    ],
)
def test_an_expanded_view_is_never_written_to(place, name, target, options):
    arguments = on(place.device, GOOD[name])
    whole = arguments.get(target, arguments.get("q"))
    with pytest.raises(ArgumentError, match=f"^{target} is written to"):
        getattr(llmkern, name)(**arguments | options | {target: whole[:1].expand_as(whole)})


@pytest.mark.places("sm80", "gpu")
def test_the_kernels_refuse_float32(place):
    with pytest.raises(ArgumentError, match=re.escape("Pass q.to(torch.float16)")):
        llmkern.flash_attn_func(*(x.to(place.device, torch.float32) for x in (Q, KV, KV)))


def test_a_tensor_that_requires_a_gradient_is_fine_where_none_is_recorded(place):
    q, k = Q.to(place.device, copy=True).requires_grad_(), KV.to(place.device)
    with torch.no_grad():
        assert not llmkern.flash_attn_func(q, k, k).requires_grad
