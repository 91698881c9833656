"""What is particular to FA3: its tiles, its pipeline, and what TMA makes of k and v.

The tests that it shares with the other attention kernels take it as their `backend`.
"""

import re
from dataclasses import replace
from math import nan

import pytest
import torch

import llmkern
from support.attention import Case, Data, ints, on

FA3 = {"backend": "fa3"}
pytestmark = pytest.mark.places("sm90", "gpu", kernel="fa3", multiprocessors=1)
every_toolkit = pytest.mark.places("sm90", "gpu", full=("sm90-12.4", "sm90-13.0"))

# For each tile, a head size that it serves, its own, and its consumers.
TILES = [(64, 64, 2), (56, 64, 3), (80, 80, 2), (72, 80, 3), (96, 96, 2), (128, 128, 2)]
TILES += [(136, 192, 2), (256, 256, 2)]


def tile_of(launch):
    return tuple(
        map(int, re.search(r"Config<[\w:]+, (\d+), (\d+), false>", launch.kernel).groups())
    )


@every_toolkit
@pytest.mark.parametrize(("dim", "padded", "consumers"), TILES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_each_tile_is_accurate(place, dim, padded, consumers, dtype):
    """Two tiles of three steps each, which end inside their rows and their keys."""
    # A third consumer is for calls that fill every multiprocessor.
    queries, copies = 64 * consumers // 3 * 2 - 1, max(place.multiprocessors // 2, 1)
    case = Case((queries,) * copies, (290,) * copies, heads=3, dim=dim, dtype=dtype, options=FA3)
    replace(case, causal=True, layout="dense" if dtype == torch.half else "paged-cache").check(
        place.device
    )
    if place.gpu:
        (launch,) = place.gpu.launches
        assert tile_of(launch) == (padded, consumers)
        assert launch.bank_conflicts == 0
        stores = [t for t in launch.traffic if t.space == "global" and t.kind == "write"]
        assert sum(t.bytes for t in stores if t.width == 16) == queries * 3 * dim * 2


@every_toolkit
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("seed", [None, pytest.param(1, marks=pytest.mark.full)])
def test_one_block_works_through_more_tiles_than_any_ring_has_slots(place, dim, seed):
    """Tiles of one step, of several and of none follow each other, with empty slots between."""
    if place.gpu:
        place.gpu.seed = seed
    queries, keys = (9, 0, 192, 5, 7, 1, 3, 20, 2, 4), (9, 30, 192, 0, 400, 1, 0, 130, 260, 4)
    Case(queries, keys, "varlen", heads=1, dim=dim, causal=True, options=FA3).check(place.device)


@pytest.mark.parametrize("page", [16, 48, 80, 256])
@pytest.mark.parametrize("dim", [80, 256])
def test_pages_of_any_size_are_read_and_nan_around_the_window_stays_out(place, page, dim):
    case = Case((20,), (333,), "paged", dim=dim, page=page, window=(140, 0), options=FA3)
    data = Data(case)
    kept = data.k[0].clone(), data.v[0].clone()
    data.k[0][: 333 - 20 - 140] = data.v[0][: 333 - 20 - 140] = nan
    results = data.run(place.device)
    data.k[0], data.v[0] = kept
    data.assert_accurate(*results)


@pytest.mark.parametrize("dim", [72, 96])
def test_nan_in_one_packed_sequence_reaches_no_other(place, dim):
    data = Data(Case((30, 40, 50), (30, 40, 150), "varlen", dim=dim, options=FA3))
    clean, _ = data.run(place.device)
    data.q[1][:] = data.k[1][:] = data.v[1][:] = nan
    out, _ = data.run(place.device)
    assert out[30:70].isnan().all()
    assert torch.equal(out[:30], clean[:30])
    assert torch.equal(out[70:], clean[70:])


@every_toolkit
@pytest.mark.parametrize("dim", [64, 72, 96, 128, 192, 256])
@pytest.mark.parametrize(("layout", "page"), [("varlen", 16), ("paged", 48)])
def test_steps_gather_the_blocks_that_a_mask_leaves(place, dim, layout, page):
    """Windows begin and sequences end inside a block, with NaN beyond."""
    masks = {"sparse": 64, "window": (330, 0), "alibi": dim == 96}
    case = Case((150, 3), (500, 70), layout, dim=dim, page=page, seed=dim, options=FA3, **masks)
    case.check(place.device)


@pytest.mark.places("sm90")
def test_hidden_blocks_cost_no_step(place):
    data = Data(Case((64,), (64 * 40,), heads=1, dim=128, sparse=64, options=FA3))
    data.extras["block_mask"] = torch.zeros(40, 40, dtype=torch.bool)
    data.extras["block_mask"][:, [0, 7, 8, 31, 39]] = True
    data.assert_accurate(*data.run("cpu"))
    # Three steps, each of which loads two panels of two runs of keys and of values.
    assert place.gpu.launches[0].count("cp.async.bulk.tensor") == 3 * 8


@pytest.mark.parametrize("axis", [0, 2], ids=["batch", "heads"])
def test_keys_and_values_may_be_broadcast(place, axis):
    q = torch.randn(2, 30, 4, 64).half().to(place.device)
    k, v = (x.narrow(axis, 0, 1).expand_as(x) for x in torch.randn(2, 2, 50, 2, 64).to(q))
    expected = llmkern.flash_attn_func(q, k.contiguous(), v.contiguous(), **FA3)
    assert torch.equal(llmkern.flash_attn_func(q, k, v, **FA3), expected)


def test_a_cache_row_that_does_not_exist_gives_nan_even_if_rows_are_broadcast(place):
    q = torch.randn(2, 3, 1, 64).half().to(place.device)
    cache = torch.ones(1, 20, 1, 64).to(q).expand(3, -1, -1, -1)
    rows = ints([2, 3]).to(place.device)
    out = llmkern.flash_attn_with_kvcache(q, cache, cache, cache_batch_idx=rows, **FA3)
    torch.testing.assert_close(out[0], torch.ones_like(q[0]))
    assert out[1].isnan().all()


@pytest.mark.places("sm90", multiprocessors=2)
@pytest.mark.parametrize(("causal", "claims"), [(False, 0), (True, 5)])
def test_blocks_stay_and_claim_tiles_only_if_those_differ(place, causal, claims):
    Case((320,), (320,), dim=128, causal=causal, options=FA3).check("cpu")
    (launch,) = place.gpu.launches
    assert launch.grid == (2, 1, 1)
    assert launch.count("atom") == claims


@pytest.mark.places("sm90")
@pytest.mark.parametrize(
    ("mask", "steps"), [({"causal": True}, 1 + 2 + 3), ({"window": (1, 0)}, 1 + 2 + 2)], ids=str
)
def test_tiles_of_keys_that_no_row_sees_are_not_loaded(place, mask, steps):
    Case((384,), (384,), heads=1, dim=128, options=FA3, **mask).check("cpu")
    # A step loads two panels each of keys and values.
    assert place.gpu.launches[0].count("cp.async.bulk.tensor") == 4 * steps


@pytest.mark.places("sm90")
def test_a_group_of_heads_shares_one_load_of_its_keys(place):
    data = Data(Case((18,), (256,), heads=7, dim=128, options=FA3))
    function, arguments = data.call()
    data.assert_accurate(*function(**arguments))
    assert place.gpu.launches[0].sectors_read(arguments["k"]) * 32 == arguments["k"].nbytes


@pytest.mark.hardware
@pytest.mark.parametrize("dim", [64, 72, 128, 256])
def test_long_calls_repeat_exactly(place, dim):
    """A race that the simulator cannot see would show as a difference."""
    data = Data(Case((2000, 1100), (2000, 3000), "paged", 8, 2, dim, causal=True, options=FA3))
    function, arguments = data.call()
    arguments = on(place.device, arguments)
    out, lse = function(**arguments)
    data.assert_accurate(out, lse)
    assert all(torch.equal(function(**arguments)[0], out) for _ in range(200))
