"""Calls that look alike share one plan. That must never show in their results."""

from dataclasses import replace
from functools import partial
from random import Random

import pytest
import torch

import llmkern
from llmkern._C import kernels
from llmkern.errors import ArgumentError
from llmkern.ops import calls
from support.attention import LAYOUTS, RAGGED_LAYOUTS, Case, ints

pytestmark = pytest.mark.places("sm80", "gpu")
EVERYTHING = Case((), (40, 75), heads=4, causal=True, alibi=True, sinks=True, fp8=True)


def plans_made():
    return {form: known.run for form, known in calls.plans.items()}


def normal(place, *shape):
    return torch.randn(shape, dtype=torch.float16, device=place.device)


def assert_attends(out, q, k, v, **options):
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(1, 2) for x in (q, k, v)), **options
    )
    torch.testing.assert_close(out.double(), expected.transpose(1, 2), atol=4e-3, rtol=0)


@pytest.mark.parametrize("layout", [*LAYOUTS, "decode"])
def test_one_plan_serves_other_data(place, layout):
    queries = (30, 1) if layout in RAGGED_LAYOUTS else (1, 1) if layout == "decode" else (9, 9)
    for seed in range(4):
        before = plans_made()
        replace(EVERYTHING, layout=layout, queries=queries, seed=seed).check(place.device)
    assert plans_made() == before


def test_a_plan_appends_and_turns_at_the_new_lengths(place):
    cos, sin = normal(place, 2, 32, 32)
    for filled in range(4):
        q, k, v = normal(place, 3, 1, 1, 2, 64)
        caches = normal(place, 2, 1, 32, 2, 64)
        again, lengths = caches.clone(), ints([filled]).to(place.device)
        before = plans_made()
        out = llmkern.flash_attn_with_kvcache(q, *caches, k, v, cos, sin, lengths)
        assert filled == 0 or plans_made() == before
        with torch.autocast(place.device.type):  # Through the dispatcher, op by op.
            expected = llmkern.flash_attn_with_kvcache(q, *again, k, v, cos, sin, lengths)
        assert torch.equal(out, expected)
        assert torch.equal(caches, again)


def test_every_call_returns_memory_of_its_own(place):
    q, k, v = normal(place, 3, 1, 5, 1, 64)
    outs = [llmkern.flash_attn_func(q, k, v) for _ in range(4)]
    assert len({out.data_ptr() for out in outs}) == 4
    for _ in range(4):
        out = torch.empty_like(q)
        assert llmkern.flash_attn_func(q, k, v, out=out) is out
        assert torch.equal(out, outs[0])


def test_tensors_that_were_one_and_the_same_may_come_apart(place):
    q, k, v = normal(place, 3, 1, 6, 1, 64)
    for _ in range(3):
        llmkern.flash_attn_func(q, k, k)
    assert_attends(llmkern.flash_attn_func(q, k, v), q, k, v)


def test_a_view_that_needs_a_copy_gets_one_every_time(place):
    for offset in 0, 0, 0, 1, 1, 1, 1:
        q, k, v = normal(place, 3 * 7 * 64 + offset)[offset:].view(3, 1, 7, 1, 64)
        assert_attends(llmkern.flash_attn_func(q, k, v), q, k, v)


def test_a_tensor_that_the_host_reads_is_read_every_time(place):
    q, k, v = normal(place, 3, 1, 8, 1, 64)
    for scale in 0.1, 0.1, 0.1, 0.3:
        out = llmkern.flash_attn_func(q, k, v, softmax_scale=torch.tensor(scale))
        assert_attends(out, q, k, v, scale=scale)


def test_it_is_read_even_if_a_kernel_gets_the_same_memory(place):
    q, k, v = normal(place, 3, 1, 8, 1, 64)
    for scale in 0.1, 0.1, 0.1, 0.3:
        sinks = torch.tensor([scale], device=place.device)
        out = llmkern.flash_attn_func(q, k, v, softmax_scale=sinks[0], sinks=sinks)
        expected = llmkern.flash_attn_func(q, k, v, softmax_scale=sinks.item(), sinks=sinks)
        assert torch.equal(out, expected)


def test_a_planned_call_still_gets_a_gradient_once_it_needs_one(place):
    q, k, v = (normal(place, 1, 9, 1, 64).requires_grad_() for _ in range(3))
    with torch.no_grad():
        for _ in range(3):
            llmkern.flash_attn_func(q, k, v)
    assert llmkern.flash_attn_func(q, k, v).requires_grad


def test_a_function_that_has_plans_still_compiles(place):
    q, k, v = normal(place, 3, 1, 10, 1, 64)
    for _ in range(3):
        out = llmkern.flash_attn_func(q, k, v)
    compiled = torch.compile(llmkern.flash_attn_func, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, k, v), out)


def test_an_option_of_the_wrong_type_spoils_no_plan_for_the_right_one(place):
    q, k, v = normal(place, 3, 1, 11, 1, 64)
    with pytest.raises(ArgumentError, match="num_splits"):
        llmkern.flash_attn_func(q, k, v, num_splits=1.0)
    assert_attends(llmkern.flash_attn_func(q, k, v, num_splits=1, window_size=[-1, -1]), q, k, v)


def test_a_scale_given_as_a_number_is_not_remembered(place):
    q, v = normal(place, 1, 1, 1, 64), normal(place, 1, 1, 1, 64).to(torch.float8_e4m3fn)
    for scale in 2.0, 2.0, 4.0, 2.0:
        assert torch.equal(llmkern.flash_attn_func(q, v, v, v_scale=scale), scale * v.half())


def varied_calls(random, batch, tokens):
    """Every function, at these sizes."""

    def half(*shape):
        return torch.zeros(shape, dtype=torch.half)

    q, k, cos, lse = (
        half(batch, tokens, 4, 64),
        half(batch, tokens, 2, 64),
        half(4096, 32),
        torch.zeros(batch, 4, tokens),
    )
    keys, starts = random.choice([16, 256, 4096]), ints(range(batch + 1)) * tokens
    caches, table, lengths = (
        half(2, 2, 16, 2, 64),
        torch.zeros(batch, keys // 16).int(),
        ints([1] * batch),
    )
    paged = {"block_table": table, "seqused_k": lengths, "out": q.flatten(0, 1)}
    a, one = torch.zeros(batch, tokens, random.choice([16, 17]), dtype=torch.int8), torch.ones(1)
    longest = random.choice([tokens, 1, 2 * tokens])
    return [
        partial(llmkern.flash_attn_func, q, k, k, causal=True, return_softmax_lse=True),
        partial(
            llmkern.flash_attn_varlen_func,
            q.flatten(0, 1),
            *caches,
            starts,
            None,
            longest,
            keys,
            **paged,
        ),
        partial(
            llmkern.flash_attn_with_kvcache,
            q,
            *caches,
            k[:, :1],
            k[:, :1],
            cos,
            cos,
            lengths,
            block_table=table,
        ),
        partial(llmkern.paged_attention, q[:, 0], *caches, table, lengths),
        partial(llmkern.write_kv_cache, k[0], k[0], *caches, ints(range(tokens))),
        partial(llmkern.apply_rotary_emb, q, cos, cos, seqlen_offsets=tokens, inplace=True),
        partial(llmkern.merge_attn_states, q, lse, q, lse),
        partial(llmkern.quantize, q[..., : random.choice([63, 64])], torch.int8),
        partial(llmkern.scaled_mm, a, a[0].T, one, one, torch.half),
    ]


@pytest.mark.places("sm90")
def test_a_plan_made_for_other_sizes_sends_what_one_made_for_these_would(place, monkeypatch):
    def sent(call):
        """Without the addresses of new tensors, which differ."""
        packets.clear()
        call()
        return packets[:]

    def record(family, op, body, tensors):
        places = {tensor.data_ptr(): i for i, tensor in enumerate(tensors)}
        packets.append((op, [places.get(word, word) for word in memoryview(body).cast("q")]))

    packets, random, grown, made = [], Random(0), {}, 0
    monkeypatch.setattr(kernels, "send", record)
    for _ in range(150):
        for call in varied_calls(
            random, random.randint(1, 4), random.choice([1, 2, random.randint(3, 99)])
        ):
            monkeypatch.setattr(calls, "plans", {})
            expected = sent(call)
            monkeypatch.setattr(calls, "plans", grown)
            before = plans_made()
            assert sent(call) == expected != []
            made += plans_made() != before
    assert made < 150  # Of 1,350 calls, so no planner ties its plan to one size.


@pytest.mark.places("cpu")
def test_a_plan_made_for_other_sizes_still_checks_them(place):
    for tokens in 3, 4, 5:
        llmkern.flash_attn_func(*normal(place, 3, tokens, tokens, 1, 8))
    q, k, v = normal(place, 3, 6, 6, 1, 8)
    for wrong in (q[:5], k, v), (q, k, v[:, :5]):
        with pytest.raises(ArgumentError, match="must have shape"):
            llmkern.flash_attn_func(*wrong)
