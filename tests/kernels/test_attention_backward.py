"""The gradients of attention, against those that autograd finds for the float64 reference."""

from math import nan
from random import Random

import pytest
import torch

import llmkern
from support.attention import Case, Data, ints, on

on_kernels = pytest.mark.places("sm80", "gpu", full=["sm90", "sm120"], kernel="attention_backward")
everywhere = pytest.mark.places(
    "cpu", "sm80", "gpu", full=["sm90", "sm120"], kernel="attention_backward"
)


@pytest.fixture
def any_order():
    """The simulator turns on torch's deterministic mode, which the backward pass would follow."""
    enabled = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(False)
    yield
    torch._C._set_deterministic_algorithms(enabled, warn_only=True)


def leaves(place, *shapes, dtype=torch.half):
    return [torch.randn(shape).to(place.device, dtype).requires_grad_() for shape in shapes]


def main_launch(place):
    return next(each for each in reversed(place.gpu.launches) if "backward_kernel" in each.kernel)


def random_case(seed, scale=1):
    random = Random(seed)

    def sometimes(chance, value, otherwise):
        return value if random.random() < chance else otherwise

    def length(most):
        return random.choice([0, 1, 64, *(random.randint(1, most * scale) for _ in range(9))])

    layout, batch = random.choice(["dense", "varlen"]), random.randint(1, 3)
    queries = tuple(length(200) for _ in range(batch))
    if layout == "dense":
        queries = (random.randint(1, 200 * scale),) * batch
    kv_heads, begin = random.randint(1, 2), random.randint(0, 100)
    dtype = random.choice([torch.float16, torch.bfloat16])
    return Case(
        queries,
        tuple(length(330) for _ in range(batch)),
        layout,
        heads=random.choice([1, 2, 3]) * kv_heads,
        kv_heads=kv_heads,
        dim=sometimes(0.4, random.choice([64, 128]), random.randint(8, 256)),
        dtype=dtype,
        scale=sometimes(0.3, random.uniform(0.01, 0.2), None),
        causal=random.random() < 0.5,
        window=sometimes(0.4, (random.randint(-1, 150), random.randint(-1, 70)), (-1, -1)),
        softcap=sometimes(0.3, random.choice([1.5, 30.0]), 0.0),
        alibi=random.random() < 0.25,
        sinks=random.random() < 0.25,
        ranges=sometimes(0.2, ((begin, begin + 70), (begin + 95, begin + 400)), ()),
        sparse=sometimes(0.2, random.choice([64, 128]), 0),
        mask=sometimes(0.3, random.choice([torch.bool, torch.float32, dtype]), None),
        dropout=sometimes(0.3, random.uniform(0.05, 0.6), 0.0),
        seed=seed,
        options={"deterministic": random.random() < 0.3},
    )


@everywhere
@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.full) for n in range(10, 24))]
)
def test_random_cases_have_accurate_gradients(place, seed, request):
    if seed % 2:
        request.getfixturevalue("any_order")
    random_case(seed).check_gradients(place.device)


@pytest.mark.hardware
@everywhere
@pytest.mark.parametrize("seed", range(30))
def test_long_random_cases_have_accurate_gradients(place, seed):
    random_case(seed, scale=8).check_gradients(place.device)


@pytest.mark.places("sm80", full=["sm86", "sm90", "sm120"], seed=1)
@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256])
def test_every_tile_is_accurate_without_bank_conflicts(place, any_order, dim):
    case = Case((150,), (270,), heads=1, dim=dim, causal=True, options={"backend": "fa2"})
    case.check_gradients(place.device)
    assert main_launch(place).bank_conflicts == 0


@pytest.mark.places("sm80")
def test_queries_that_see_none_of_a_tile_of_keys_are_not_visited(place):
    def products(**options):
        Data(Case((512,), (512,), heads=1, **options)).differentiate(place.device)
        return main_launch(place).count("mma")

    whole = 5 * 512 * 512 * 64 // (16 * 8 * 16)
    assert products(causal=True) == whole * 20 // 32
    assert products(window=(63, 0)) == whole * 11 // 32
    assert products(options={"block_mask": torch.eye(8).bool()}) == whole * 8 // 32


@on_kernels
@pytest.mark.parametrize("asked_by", ["argument", "torch"])
def test_a_deterministic_pass_gives_the_same_bits_in_any_order(place, any_order, asked_by):
    torch._C._set_deterministic_algorithms(asked_by == "torch")
    keys = 640 if place.gpu else 8192
    q, k, v = leaves(place, (1, 64, 1, 64), (1, keys, 1, 64), (1, keys, 1, 64))
    # Sums that cancel show their order even when they are rounded to 16 bits.
    out = llmkern.flash_attn_func(q / 4096, k + 1000, v, deterministic=asked_by == "argument")
    dout, results = torch.randn_like(out), []
    for seed in range(3):
        if place.gpu:
            place.gpu.seed = seed
        results.append(torch.autograd.grad(out, q, 64 * dout, retain_graph=True)[0])
    assert all(torch.equal(each, results[0]) for each in results)


@everywhere
def test_understated_maxima_change_no_gradient(place, any_order):
    data = Data(Case((70, 3), (300, 140), "varlen", heads=1))
    call = data.call
    data.call = lambda: (call()[0], call()[1] | {"max_seqlen_q": 20, "max_seqlen_k": 1})
    data.assert_accurate_gradients(*data.differentiate(place.device))


@everywhere
def test_tokens_outside_every_sequence_and_unseen_keys_get_zeros(place):
    q, k, v = leaves(place, (40, 2, 64), (200, 1, 64), (200, 1, 64))
    seen = torch.zeros(200, dtype=torch.bool)
    seen[120:150] = True  # 20 queries with a window of 11, on the first 145 keys from 5 on.
    with torch.no_grad():
        k[~seen], v[~seen], q[:3], q[23:] = nan, nan, nan, nan
    given = {
        "cu_seqlens_q": ints([3, 23]),
        "cu_seqlens_k": ints([5, 170]),
        "seqused_k": ints([145]),
    }
    given |= {"max_seqlen_q": 20, "max_seqlen_k": 145, "window_size": (10, 0)}
    out = llmkern.flash_attn_varlen_func(q, k, v, **on(place.device, given))
    dq, dk, dv = (x.cpu() for x in torch.autograd.grad(out, (q, k, v), torch.randn_like(out)))
    assert all(x.isfinite().all() for x in (dq, dk, dv))
    assert dq.flatten(1).any(1).tolist() == [3 <= i < 23 for i in range(40)]
    assert torch.equal(dk.flatten(1).any(1), seen)
    assert torch.equal(dv.flatten(1).any(1), seen)


@on_kernels
@pytest.mark.parametrize("used", [-1, 71, 2**31 - 1])
@pytest.mark.parametrize("packed", [False, True])
def test_a_bad_sequence_gets_nan_and_the_others_their_gradients(place, used, packed):
    q, k, v = leaves(place, (3, 20, 2, 64), (3, 70, 1, 64), (3, 70, 1, 64))

    def gradients(used):
        given = on(place.device, {"seqused_k": ints([70, used, 33])})
        if packed:
            starts = (ints(range(0, 4 * n, n)).to(place.device) for n in (20, 70))
            operands = (x.flatten(0, 1) for x in (q, k, v))
            out = llmkern.flash_attn_varlen_func(*operands, *starts, 20, 70, **given)
        else:
            out = llmkern.flash_attn_func(q, k, v, **given)
        return torch.autograd.grad(out.sum(), (q, k, v))

    for bad, good in zip(gradients(used), gradients(70), strict=True):
        assert bad[1].isnan().all()
        assert torch.equal(bad[::2], good[::2])


@on_kernels
@pytest.mark.parametrize("keys", [(0, 70, 2**30, 70, 140), (0, 70, -(2**31), 70, 140)])
def test_bad_starts_of_keys_touch_no_other_sequence(place, keys):
    q, k, v = leaves(place, (40, 1, 64), (140, 1, 64), (140, 1, 64))

    def gradients(keys):
        starts = ints(range(0, 50, 10)).to(place.device), ints(keys).to(place.device)
        out = llmkern.flash_attn_varlen_func(q, k, v, *starts, 10, 70)
        return torch.autograd.grad(out, (q, k, v), torch.ones_like(out))

    (dq, *bad), (_, *good) = gradients(keys), gradients((0, 70, 70, 70, 140))
    assert dq.isnan().all(2).flatten().tolist() == [10 <= i < 30 for i in range(40)]
    assert all(map(torch.equal, bad, good))


@everywhere
@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_empty_operands_have_gradients_of_zero(place, queries, keys):
    operands = leaves(place, (2, queries, 2, 64), (2, keys, 1, 64), (2, keys, 1, 64))
    gradients = torch.autograd.grad(llmkern.flash_attn_func(*operands).sum(), operands)
    assert not any(each.any() for each in gradients)
