"""The cases: their arithmetic, and every contender that can run here."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llmkern.bench.attention import flex, peers
from llmkern.bench.attention.case import Attention
from llmkern.bench.case import Contender
from llmkern.bench.ceilings import CEILINGS
from llmkern.bench.clocks import GpuClock, HostClock
from llmkern.bench.groups import GROUPS, LEAST_TRAFFIC
from llmkern.bench.measure import measure

CPU = torch.device("cpu")
CASES = {group.name: group.cases(seed=0) for group in GROUPS}
each_group = pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.name)


def statuses(case, field):
    torch.manual_seed(0)
    with torch.no_grad():
        outcomes = measure(case, field, HostClock(), lambda contender: None)
    return {name: o.status if o.status == "ok" else o.detail for name, o in outcomes.items()}


def named(case, *names):
    return [contender for contender in case.contenders() if contender.name in names]


@each_group
@pytest.mark.places("sm90", "gpu")
def test_the_kernels_pass_the_benchmarks_check(place, group):
    case = CASES[group.name][0].shrunk()
    clock = GpuClock(place.device) if place.name == "gpu" else HostClock()
    outcome = measure(case, named(case, group.ours), clock, lambda contender: None)[group.ours]
    if group.families == ("scaled_mm_fp8",) and place.sm < 89:
        assert outcome.status == "missing"
    else:
        assert outcome.status == "ok", outcome.detail
    assert place.name == "gpu" or place.gpu.launches


@st.composite
def batches(draw):
    kind = draw(st.sampled_from(["full", "causal", "window", "sparse"]))
    keys = draw(st.lists(st.integers(2, 330), min_size=1, max_size=3))
    if draw(st.booleans()):
        keys = [keys[0]] * len(keys)
    decodes = kind != "full" and draw(st.booleans())
    return Attention(
        heads=4,
        kv_heads=draw(st.sampled_from([1, 2, 4])),
        dim=16,
        queries=tuple(1 if decodes else length for length in keys),
        keys=tuple(keys),
        causal=kind != "full",
        window=draw(st.integers(1, 300)) if kind == "window" else 0,
        local_blocks=draw(st.integers(1, 3)) if kind == "sparse" else 0,
        paged=decodes,
    )


def visible(batch, sequence):
    """The mask from its definition, as (heads, queries, keys)."""
    queries, keys = batch.queries[sequence], batch.keys[sequence]
    axes = torch.arange(batch.heads), torch.arange(keys - queries, keys), torch.arange(keys)
    head, at, key = torch.meshgrid(axes, indexing="ij")
    sees = key <= (at if batch.causal else keys)
    if batch.window:
        sees &= at - key < batch.window
    if batch.local_blocks:
        is_local = at // 64 - key // 64 < batch.local_blocks
        sees &= is_local | ((key // 64 + head * (8 // batch.heads) + 1) % 8 == 0)
    return sees


quickly = settings(max_examples=30, deadline=None, derandomize=True, database=None)


@quickly
@given(batches())
def test_work_counts_only_what_the_mask_lets_through(batch):
    masks = [visible(batch, sequence) for sequence in range(batch.size)]
    keys_read = sum(int(m.any(1).unflatten(0, (batch.kv_heads, -1)).any(1).sum()) for m in masks)
    assert batch.flops == 4 * batch.dim * sum(int(mask.sum()) for mask in masks)
    assert batch.traffic == 2 * 2 * batch.dim * (batch.heads * sum(batch.queries) + keys_read)


@quickly
@given(batches())
def test_flex_gets_exactly_the_mask_and_no_block_that_is_all_hidden(batch):
    q, k, _ = batch.padded(*batch.inputs(CPU))
    mask = flex.block_mask(batch, q.shape[1], k.shape[1], CPU)
    size = mask.BLOCK_SIZE[0]

    def spread(counts, columns, sequence):
        listed = torch.arange(columns.shape[-1]) < counts[sequence, ..., None]
        return torch.zeros_like(listed).scatter(-1, columns[sequence].long(), listed)

    for sequence, (queries, keys) in enumerate(zip(batch.queries, batch.keys, strict=True)):
        query, key = torch.arange(queries)[:, None], torch.arange(k.shape[1])
        cut = spread(mask.kv_num_blocks, mask.kv_indices, sequence)
        whole = spread(mask.full_kv_num_blocks, mask.full_kv_indices, sequence)
        at = ..., query // size, key // size
        sees = whole[at] | (cut[at] & mask.mask_mod(sequence, 0, query, key))
        assert torch.equal(sees[..., :keys].expand(batch.heads, -1, -1), visible(batch, sequence))
        assert not sees[..., keys:].any()
        head, row, column = sees.nonzero(as_tuple=True)
        needed = torch.zeros_like(cut)
        needed[head, row // size, column // size] = True
        assert torch.equal(cut | whole, needed)


@quickly
@given(batches())
def test_every_layout_gives_the_references_answer(batch):
    field = named(batch, "llmkern")
    if not batch.local_blocks:
        # llmkern's functions have flash-attn's signatures.
        field.append(Contender("flash-attn", partial(peers.flash_attn, module="llmkern")))
    if not (batch.local_blocks or batch.window):
        # cuDNN's settings, on the backend that a CPU has.
        for contender in named(batch, "cudnn", "cudnn/by-head", "cudnn/folded", "torch-flash"):
            field.append(replace(contender, prepare=partial(contender.prepare, backend="MATH")))
    assert statuses(batch, field) == {contender.name: "ok" for contender in field}


def test_torchs_backward_op_takes_the_arguments_that_it_is_given():
    case = CASES["backward"][0].shrunk()
    inputs = case.inputs(torch.device("meta"))
    for contender in named(case, "torch-flash", "torch-flash/varlen"):
        call = contender.prepare(case, *inputs)
        result = call.result(call.function(*call.arguments))
        assert result.shape == (sum(case.keys), case.heads + 2 * case.kv_heads, case.dim)


@pytest.mark.parametrize("group", ["prefill", "vision", "decode-uneven", "decode-mixed"])
def test_torchs_gpu_only_ops_take_the_arguments_that_they_are_given(group):
    """A CPU has no kernel for them, which torch says only after it has matched their schemas."""
    case = CASES[group][-1].shrunk()
    field = named(case, "torch-flash/varlen", "torch-flash/two-calls", "cudnn/varlen")
    for name, detail in statuses(case, field).items():
        is_offset = (group, name) == ("decode-mixed", "cudnn/varlen")
        assert ("causal mask" if is_offset else "with arguments from the 'CPU' backend") in detail
    assert len(field) >= 2


@each_group
def test_llmkern_accepts_a_groups_shapes_at_their_full_size(group):
    for case in CASES[group.name][0], CASES[group.name][-1]:
        call = named(case, group.ours)[0].prepare(case, *case.inputs(torch.device("meta")))
        assert call.result(call.function(*call.arguments)).numel(), case.name


@each_group
def test_a_seed_changes_the_random_shapes_alone(group):
    cases, others = CASES[group.name], group.cases(seed=1)
    assert group.cases(seed=0) == cases
    changed = [case != other for case, other in zip(cases, others, strict=True)]
    assert changed == [case.name.startswith("random") for case in cases]
    assert len({case.name for case in cases}) == len(cases)


def test_a_target_of_bandwidth_has_shapes_that_count():
    for group in (group for group in GROUPS if group.bandwidth):
        assert sum(case.traffic >= LEAST_TRAFFIC for case in CASES[group.name][:-1]) >= 2


def test_the_ceilings_are_checked_too():
    for case in (case.shrunk() for case in CEILINGS):
        assert set(statuses(case, case.contenders()).values()) == {"ok"}


@pytest.mark.full
@pytest.mark.parametrize(
    "group", ["window", "block-sparse", "int8", "quantize", "rotary", "cache-write"]
)
def test_the_compiled_peers_are_right(group):
    case = CASES[group][1].shrunk()
    (peer,) = (c for c in case.contenders() if c.compiles and c.module == "torch")
    assert statuses(case, [peer]) == {peer.name: "ok"}
