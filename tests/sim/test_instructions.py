"""Ordinary instructions, against the host's compiler, NVIDIA's libraries and NumPy."""

import re

import numpy as np
import pytest
import torch

from llmkern import sim
from sim.harness import PROJECT, probes, run_small, run_snippet

SCALARS = (PROJECT / "csrc/scalars.cu").read_text()
EXPRESSIONS = re.findall(r"^  (EXACT|DEFINED|CLOSE)\((.*?)\);$", SCALARS, re.M | re.S)


@pytest.fixture(scope="module")
def evaluated():
    """Random bits, ordinary numbers, and every pair of awkward ones."""
    random = np.random.default_rng(0)
    floats = np.float32([0, 0.5, 1, 1.5, 2.5, 448, 464, 65520, 2**31, 1e-40, 6e-8, np.inf, np.nan])
    awkward = [*floats.view("u4"), *(-floats).view("u4"), 1, 2, 31, 32, 2**31 - 1, 2**32 - 1]
    a, b = (axis.ravel() for axis in np.meshgrid(np.uint32(awkward), np.uint32(awkward)))
    scales = 10.0 ** random.integers(-5, 4, (1000, 1))
    words = np.vstack(
        [
            random.integers(0, 2**32, (1000, 4), np.uint32),
            (random.normal(size=(1000, 4)) * scales).astype("f4").view("u4"),
            np.stack([a, np.roll(b, 3), b, np.roll(a, 5)], 1),
        ]
    )
    on_device, on_host = torch.zeros(2, len(words), len(EXPRESSIONS), dtype=torch.int64)
    with sim.device("sm90", project=PROJECT):
        probes.call("small", "evaluate_twice", torch.tensor(words.view("i8")), on_device, on_host)
    return words, on_device.numpy(), on_host.numpy()


@pytest.mark.parametrize("column", range(len(EXPRESSIONS)), ids=[e[:40] for _, e in EXPRESSIONS])
def test_an_expression_gives_what_the_host_gives(evaluated, column):
    words, on_device, on_host = evaluated
    found, expected = on_device[:, column], on_host[:, column]
    if EXPRESSIONS[column][0] == "CLOSE":
        # CUDA documents at most 3 ulp for these functions, and glibc at most 2.
        tiny = np.finfo("f4").smallest_subnormal
        np.testing.assert_allclose(found.view("f8"), expected.view("f8"), 5 * 2.0**-23, 5 * tiny)
    else:
        wrong = np.flatnonzero(found != expected)[:3]
        assert not wrong.size, [list(map(hex, [*words[i], found[i], expected[i]])) for i in wrong]


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("lop3.b32 %r0, 0xF0F0, 0xCCCC, 0xAAAA, 0x1A;", 0x1A1A),
        ("prmt.b32 %r0, 0x7F80, 0, 0x0198;", 0x807F00FF),
        ("bfe.s32 %r0, 0xA0, 4, 4;", 0xFFFFFFFA),
        ("bfe.s32 %r0, 0x80000000, 28, 9;", 0xFFFFFFF8),
        ("bfe.u32 %r0, 0xFFFFFFFF, 4, 0;", 0),
        ("bfi.b32 %r0, 0xABC, 0x11111111, 28, 8;", 0xC1111111),
        ("bfind.s32 %r0, -5;", 2),
        ("bfind.u32 %r0, 0;", 0xFFFFFFFF),
        ("bmsk.clamp.b32 %r0, 4, 40;", 0xFFFFFFF0),
        ("mad.lo.cc.u32 %r0, -1, -1, -1; madc.hi.u32 %r0, -1, -1, 0;", 0xFFFFFFFF),
        ("mad.lo.cc.u32 %r0, -1, -1, -2; madc.hi.u32 %r0, -1, -1, 0;", 0xFFFFFFFE),
        ("mad.lo.cc.u32 %r0, 1, 1, -1; madc.lo.u32 %r0, 3, 4, %r0;", 13),
        ("shl.b32 %r0, 1, 32;", 0),
        ("shr.s32 %r0, -8, 0xFFFFFFFF;", 0xFFFFFFFF),
        ("cvt.pack.sat.s8.s32.b32 %r0, 300, -300, 0x1234;", 0x12347F80),
        ("cvt.rni.sat.s8.f32 %r0, -2.5;", 0xFFFFFFFE),
        ("cvt.rn.relu.f16x2.f32 %r0, 1.0, -1.0;", 0x3C000000),
        ("ex2.approx.ftz.f32 %r0, -130.0;", 0),
        ("rcp.approx.ftz.f32 %r0, 0f00400000;", 0x7F800000),
        ("max.f32 %r0, 1.0, 2.0, 4.0;", 0x40800000),
        ("fma.rn.bf16x2 %r0, 0x00017E80, 0x7E800001, 0;", 0x3C003C00),
    ],
)
def test_a_corner_is_as_the_manual_defines_it(instruction, expected):
    out = np.zeros(1, np.uint32)
    run_snippet(f"{instruction} st.global.u32 [%rd0], %r0;", out, block=1)
    assert hex(out[0]) == hex(expected)


@pytest.mark.parametrize("count", [0, 5, 16])
def test_cp_async_fills_what_it_does_not_read_with_zeros(count):
    source, out = torch.arange(1, 17, dtype=torch.uint8)[: max(count, 1)], np.ones(16, np.uint8)
    body = f"""
        .shared .align 16 .b8 staged[16];
        cp.async.cg.shared.global [staged], [%rd0], 16, {count};
        cp.async.wait_all;
        ld.shared.v2.u64 {{%rd2, %rd3}}, [staged];
        st.global.v2.u64 [%rd1], {{%rd2, %rd3}};"""
    assert run_snippet(body, source, out, block=1).bytes_read == count
    assert out.tolist() == [*range(1, count + 1), *[0] * (16 - count)]


@pytest.fixture(params=[None, 1])
def gpu(request):
    return sim.Gpu("sm90", seed=request.param)


def integers(*shape):
    return np.random.default_rng(0).integers(0, 1000, shape, np.int32)


def test_cub_sorts_and_scans(gpu):
    keys, sums = integers(3, 256) - 500, integers(3, 256)
    expected = np.sort(keys)
    run_small("sort_and_scan", keys, sums, gpu=gpu, grid=3, block=128)
    np.testing.assert_array_equal(keys, expected)
    np.testing.assert_array_equal(sums, expected.cumsum(1))


def test_parts_of_a_warp_reduce_and_shuffle_on_their_own(gpu):
    values, out = integers(2, 32), integers(2, 32, 4)
    run_small("groups_in_a_warp", values, out, gpu=gpu, block=64)
    for warp, lane in np.ndindex(2, 32):
        peers = values[warp][values[warp] % 3 == values[warp, lane] % 3]
        assert out[warp, lane].tolist() == [len(peers), peers.sum(), peers[0], (values % 2).sum()]


def test_atomics_lose_no_update(gpu):
    values, counts, total = integers(5 * 70), np.zeros(8, np.int32), np.zeros(1, np.float32)
    run_small("histogram", values, counts, total, gpu=gpu, grid=5, block=70)
    assert (counts.tolist(), total[0]) == (np.bincount(values % 8).tolist(), values.sum())


def test_a_block_may_spin_on_another_that_is_resident(gpu):
    order = integers(4)
    run_small("take_turns", np.zeros(1, np.int32), order, gpu=gpu, grid=4)
    assert order.tolist() == [3, 2, 1, 0]


def test_blocks_of_a_cluster_read_each_others_shared_memory(gpu):
    values = integers(2, 4, 64)
    expected = np.roll(values, -1, 1)
    run_small("rotate_in_cluster", values, gpu=gpu, grid=8, block=64)
    np.testing.assert_array_equal(values, expected)


def test_a_seed_decides_the_order_of_warps():
    def order(seed):
        tickets, gpu = integers(8), sim.Gpu("sm90", seed=seed)
        run_small("take_tickets", np.zeros(1, np.int32), tickets, gpu=gpu, block=256)
        assert sorted(tickets) == list(range(8))
        return tuple(tickets)

    assert order(1) == order(1)
    assert len({order(seed) for seed in range(10)}) > 3


@pytest.mark.parametrize(("mode", "tie"), [("rna", 1 + 2**-10), ("rn", 1)])
def test_rounding_to_tf32_keeps_ten_bits(mode, tie):
    values = np.array([1 + 2**-11, -1 - 3 * 2**-11, 1 + 2**-12, np.inf, np.nan], np.float32)
    body = f"""
        mov.u32 %r0, %tid.x; mad.wide.u32 %rd1, %r0, 4, %rd0; ld.global.f32 %r1, [%rd1];
        cvt.{mode}.tf32.f32 %r2, %r1; st.global.b32 [%rd1], %r2;"""
    run_snippet(body, values, block=5)
    np.testing.assert_array_equal(values, [tie, -1 - 2**-9, 1, np.inf, np.nan])
