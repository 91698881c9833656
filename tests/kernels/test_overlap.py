"""An output that shares memory with another argument gives the right result, or is refused."""

from random import Random

import pytest
import torch

import llmkern
from llmkern.errors import ArgumentError
from llmkern.ops.overlap import layout, share_a_byte
from support.attention import ints


def random_view(random, memory):
    shape = [random.randint(1, 4) for _ in range(random.randint(0, 3))]
    strides = [random.choice([0, 1, 2, 3, 4, 7, 8, 16, 24]) for _ in shape]
    dtype = random.choice([torch.uint8, torch.int16, torch.int32])
    return memory.view(dtype).as_strided(shape, strides, random.randint(0, 12))


def test_views_overlap_exactly_when_writing_to_one_changes_the_other():
    random, answers = Random(0), []
    for _ in range(3000):
        memory = torch.zeros(1024, dtype=torch.uint8)
        a, b = random_view(random, memory), random_view(random, memory)
        a.fill_(-1 if a.is_signed() else 255)
        answers.append(share_a_byte(layout(a), layout(b), b.data_ptr() - a.data_ptr()))
        assert answers[-1] == bool(b.any())
    assert 500 < sum(answers) < 2500


def refusals(device):
    """For each, the two arguments that the error names, and a call on views of `memory`."""
    memory = torch.zeros(8192, dtype=torch.uint8, device=device)

    def at(start, *shape, dtype=torch.half):
        return memory.view(dtype)[start:][: torch.Size(shape).numel()].view(shape)

    def own(*shape, dtype=torch.half):
        return torch.ones(shape, dtype=dtype, device=device)

    x, later, other = at(0, 1, 16, 1, 16), at(16, 1, 16, 1, 16), own(1, 16, 1, 16)
    new, cos, lse, one = own(1, 1, 1, 16), own(16, 8), own(1, 1, 16).float(), own(1).float()
    a, weight = at(0, 16, 16, dtype=torch.int8), own(16, 16, dtype=torch.int8).T
    slots, table, length = (t.to(device) for t in (torch.arange(16), ints([[0]]), ints([1])))
    attend, cached, mm = llmkern.flash_attn_func, llmkern.flash_attn_with_kvcache, llmkern.scaled_mm
    return memory, [
        ("out", "k", lambda: attend(other, x, other, out=x)),
        ("out", "v", lambda: attend(other, other, later, out=x)),
        ("out", "k", lambda: attend(x, x, x, out=x)),
        ("out", "q", lambda: attend(later, other, other, out=x)),
        ("out", "q", lambda: attend(x.transpose(1, 3), other, other, out=x)),
        ("out", "sinks", lambda: attend(other, other, other, sinks=at(40, 1), out=x)),
        (
            "out",
            "seqused_k",
            lambda: attend(other, other, other, seqused_k=at(9, 1, dtype=torch.int32), out=x),
        ),
        ("out", "v", lambda: llmkern.paged_attention(new[0], other, x, table, length, out=x[:, 3])),
        ("k_cache", "out", lambda: cached(new, x, other, new, new, cache_seqlens=2, out=x[:, :1])),
        ("v_cache", "q", lambda: cached(x[:, 2:3], other, x, new, new, cache_seqlens=2)),
        ("k_cache", "k", lambda: cached(new, x, other, x[:, 5:6], new, cache_seqlens=2)),
        ("k_cache", "v_cache", lambda: cached(new, x, x, new, new * 2, cache_seqlens=2)),
        ("k_cache", "v_cache", lambda: cached(new, x, x, new, new, cos, cos, cache_seqlens=2)),
        ("k_cache", "v_cache", lambda: llmkern.write_kv_cache(other[0], other[0], x, later, slots)),
        (
            "v_cache",
            "k",
            lambda: llmkern.write_kv_cache(later[0], other[0], other.clone(), x, slots),
        ),
        ("x", "cos", lambda: llmkern.apply_rotary_emb(x, at(8, 16, 8), cos, inplace=True)),
        ("out", "suffix_output", lambda: llmkern.merge_attn_states(x, lse, later, lse, out=x)),
        (
            "out",
            "prefix_lse",
            lambda: llmkern.merge_attn_states(
                x, at(4, 1, 1, 16, dtype=torch.float32), other, lse, out=x
            ),
        ),
        ("out", "x", lambda: llmkern.quantize(at(0, 16, 16), torch.int8, out=a)),
        ("out", "x", lambda: llmkern.quantize_asymmetric(at(64, 16, 16), out=a)),
        (
            "out",
            "scale",
            lambda: llmkern.quantize(own(16, 16), torch.int8, at(3, 1, dtype=torch.float32), out=a),
        ),
        ("out", "a", lambda: mm(a, weight, one, one, torch.half, out=at(0, 16, 16))),
        ("out", "b", lambda: mm(weight.T, a.T, one, one, torch.half, out=at(64, 16, 16))),
        (
            "out",
            "bias",
            lambda: mm(weight.T, weight, one, one, torch.half, at(16, 16), out=at(0, 16, 16)),
        ),
    ]


def test_every_op_refuses_before_it_writes_anything(place):
    memory, calls = refusals(place.device)
    for written, other, call in calls:
        with pytest.raises(
            ArgumentError, match=f"^{written} is written to, but it overlaps {other}\\."
        ):
            call()
    assert not memory.any()


def test_a_plan_that_has_served_other_memory_still_refuses(place):
    q, k, v, out = torch.randn(4, 1, 8, 1, 64).to(place.device, torch.half)
    for _ in range(3):
        llmkern.flash_attn_func(q, k, v, out=out)
    with pytest.raises(ArgumentError, match="overlaps k"):
        llmkern.flash_attn_func(q, k, v, out=k)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_a_compiled_call_is_right_or_refused(place, backend):
    def attend(q, k, v):
        return llmkern.flash_attn_func(q, k, v, out=k)

    torch.compiler.reset()
    q, k, v = (torch.randn(1, 200, 1, 64).to(place.device, torch.half) for _ in range(3))
    expected = llmkern.flash_attn_func(q, k, v)
    try:
        outcome = torch.equal(
            torch.compile(attend, fullgraph=True, backend=backend)(q, k, v), expected
        )
    except ArgumentError as error:
        outcome = "overlaps k" in str(error)
    assert outcome


def test_views_that_only_interleave_are_taken(place):
    """As the parts of one projection do. The output replaces the queries among them."""
    q, k, v = torch.randn(2, 70, 3, 2, 64).to(place.device, torch.half).unbind(2)
    expected = llmkern.flash_attn_func(q, k, v)
    assert torch.equal(llmkern.flash_attn_func(q, k, v, out=q.detach()), expected)


def test_one_cache_may_hold_keys_that_are_their_own_values(place):
    k = torch.randn(16, 1, 64).to(place.device, torch.half)
    cache = torch.zeros_like(k)[None]
    llmkern.write_kv_cache(k, k, cache, cache, torch.arange(16, device=place.device))
    assert torch.equal(cache[0], k)


def test_paged_caches_may_be_one_pool_shifted_by_a_page(place):
    """As in transformers, whose block tables then name every other page."""
    pool = torch.zeros(4, 16, 1, 64, dtype=torch.half, device=place.device)
    k, v = torch.randn(2, 2, 1, 1, 64).to(place.device, torch.half)
    options = {"cache_seqlens": 0, "block_table": ints([[2], [0]]).to(place.device)}
    assert torch.equal(llmkern.flash_attn_with_kvcache(k, pool[:-1], pool[1:], k, v, **options), v)
    assert torch.equal(pool[:, 0], torch.cat((k[1], v[1], k[0], v[0])))
    for v_cache in pool[:-1], pool.flatten(0, 1)[1:49].view(3, 16, 1, 64):
        with pytest.raises(ArgumentError, match="overlaps v_cache"):
            llmkern.flash_attn_with_kvcache(k, pool[:-1], v_cache, k, v, **options)
