"""The attention ops under torch's own tools: opcheck, torch.compile and export."""

import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import llmkern
from llmkern.errors import ArgumentError
from support import REPOSITORY
from support.attention import LAYOUTS, Case, Data, ints, on
from support.rotary import tables
from support.subclass import Wrapper


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def step(q, k, v, cache, cos, sin, lengths, table, slots):
    """Every op but plain attention, on caches that are views of one tensor."""
    k_cache, v_cache = cache.transpose(1, 2).split(q.shape[-1], -1)
    k = llmkern.apply_rotary_emb(k.clone(), cos, sin, inplace=True, seqlen_offsets=lengths)
    llmkern.write_kv_cache(k[:, 0], v[:, 0], k_cache, v_cache, slots)
    first = llmkern.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cos, sin, lengths, block_table=table, return_softmax_lse=True
    )
    out, lse = llmkern.paged_attention(
        llmkern.apply_rotary_emb(q, cos, sin)[:, 0], k_cache, v_cache, table, lengths,
        return_softmax_lse=True,
    )  # fmt: skip
    return llmkern.merge_attn_states(*first, out[:, None], lse[..., None])


def step_arguments(device):
    torch.manual_seed(0)
    q, k, v, cache = (
        torch.randn(shape).half()
        for shape in ((2, 1, 4, 64), (2, 1, 2, 64), (2, 1, 2, 64), (4, 2, 16, 128))
    )
    places = ints([20, 5]), ints([[3, 0], [1, -1]]), torch.tensor([50, 17])
    return [x.to(device) for x in (q, k, v, cache, *tables(32, 32, torch.half), *places)]


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, check_stride=True)


@pytest.mark.places("cpu", "gpu", full=["sm80"])
def test_every_op_passes_opcheck(place):
    calls = {}

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "llmkern":
                calls[func] = args
            return func(*args, **kwargs or {})

    with Record():
        step(*step_arguments(place.device))
    assert len(calls) == 4
    for func, args in calls.items():
        torch.library.opcheck(func, args)


@pytest.mark.places("cpu", "gpu", full=["sm80"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_a_compiled_step_gives_the_eager_results_and_cache(place, backend):
    eager, compiled = step_arguments(place.device), step_arguments(place.device)
    assert_same(torch.compile(step, fullgraph=True, backend=backend)(*compiled), step(*eager))
    assert_same(compiled, eager)


@pytest.mark.places("cpu", "gpu")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.parametrize("layout", LAYOUTS[:2] + LAYOUTS[-1:])
def test_one_dynamic_graph_serves_other_lengths_with_every_option(place, layout, backend):
    options = {"window": (40, 0), "softcap": 20.0, "ranges": ((3, 9),), "sparse": 64}
    options |= dict.fromkeys(("causal", "alibi", "sinks", "fp8"), True)
    compiled = None
    for queries, keys in (7, 70), (9, 101):
        data = Data(Case((queries,) * 3, (keys, 30, 50), layout, heads=4, kv_heads=2, **options))
        function, arguments = data.call()
        with torch._dynamo.config.patch(error_on_recompile=queries == 9):
            compiled = compiled or torch.compile(
                function, fullgraph=True, dynamic=True, backend=backend
            )
            data.assert_accurate(*compiled(**on(place.device, arguments)))


def test_an_exported_program_calls_the_op():
    class Attention(torch.nn.Module):
        def forward(self, x):
            return llmkern.flash_attn_func(x, x, x, causal=True)

    x = torch.randn(1, 9, 2, 8)
    program = torch.export.export(Attention(), (x,))
    assert "llmkern.attention" in str(program.graph)
    assert torch.equal(program.module()(x), Attention()(x))


def test_meta_tensors_give_the_shapes_of_the_results():
    results = step(*step_arguments("meta"))
    assert [(x.shape, x.device.type) for x in results] == [
        ((2, 1, 4, 64), "meta"),
        ((2, 4, 1), "meta"),
    ]


def test_the_first_call_of_a_process_may_be_compiled():
    script = """
import torch, llmkern

@torch.compile(fullgraph=True, backend="aot_eager")
def attend(x, cos):
    return llmkern.flash_attn_func(llmkern.apply_rotary_emb(x, cos, cos), x, x)

assert attend(torch.ones(1, 2, 1, 8), torch.ones(2, 4)).eq(1).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.places("cpu", "gpu", full=["sm80"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "read", [lambda x: x, lambda x: x.item(), int], ids=["tensor", "item", "int"]
)
def test_max_seqlen_may_be_computed_in_the_graph(place, backend, read):
    """As Qwen-VL's vision tower does."""

    def attend(x, cos, sin, starts, mask):
        longest = read(starts.diff().max())
        x = llmkern.apply_rotary_emb(x, cos, sin, cu_seqlens=starts, max_seqlen=longest)
        return llmkern.flash_attn_varlen_func(
            x, x, x, starts, starts, longest, longest, block_mask=mask
        )

    compiled = torch.compile(attend, fullgraph=True, backend=backend)
    x, mask = torch.randn(30, 2, 64).half(), torch.ones(1, 1, dtype=torch.bool)
    with torch._dynamo.config.patch(capture_scalar_outputs=True, error_on_recompile=True):
        for middle in 10, 29:
            given = x, *tables(30, 32, torch.half), ints([0, middle, 30]), mask
            given = [tensor.to(place.device) for tensor in given]
            assert torch.equal(compiled(*given), attend(*given))


def test_the_profiler_sees_every_op(place):
    arguments = step_arguments(place.device)
    step(*arguments)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
    ) as profile:
        step(*arguments)
    names = Counter(event.name for event in profile.events() if event.name.startswith("llmkern::"))
    ops = {"rotary": 2, "cache_write": 2, "attention": 2, "merge_states": 1}
    assert names == {f"llmkern::{name}": count for name, count in ops.items()}


def test_a_subclass_sees_the_op_whichever_argument_it_is(place):
    function, arguments = Data(Case((3,), (20,), "paged", sinks=True, alibi=True)).call()
    arguments = on(place.device, arguments)
    expected = function(**arguments)
    for name in [name for name, value in arguments.items() if torch.is_tensor(value)]:
        Wrapper.seen.clear()
        results = function(**arguments | {name: Wrapper(arguments[name])})
        assert torch.ops.llmkern.attention.default in Wrapper.seen
        assert_same(results, expected)


@pytest.mark.parametrize("offset", [0, 64], ids=["whole", "view"])
@pytest.mark.parametrize("name", ["k", "sinks"])
def test_a_tensor_whose_memory_is_freed_is_refused(place, name, offset):
    function, arguments = Data(Case((3,), (20,), sinks=True)).call()
    arguments = on(place.device, arguments)
    storage = arguments[name].new_zeros(offset + arguments[name].numel())
    freed = storage[offset:].view_as(arguments[name])
    function(**arguments | {name: freed})
    storage.untyped_storage().resize_(0)  # As FSDP does.
    try:
        with pytest.raises(ArgumentError, match="address is null"):
            function(**arguments | {name: freed})
    finally:
        storage.untyped_storage().resize_(storage.nbytes)  # pytest may print it.


def test_a_lazily_negated_tensor_counts_as_negated(place):
    q, k, v = torch.randn(3, 1, 4, 1, 64).to(place.device, torch.half)
    assert torch.equal(
        llmkern.flash_attn_func(q, k, torch._neg_view(v)), llmkern.flash_attn_func(q, k, -v)
    )


def writes(device):
    """Calls, each with the tensor that it writes to."""

    def new(*shape, dtype=torch.half):
        return torch.ones(shape, dtype=dtype, device=device)

    x, cos, lse, one = new(1, 1, 1, 16), new(1, 8), new(1, 1, 1).float(), new(1).float()
    cache, a = new(1, 1, 1, 16), new(16, 16, dtype=torch.int8)
    return [
        (new(1, 1, 1, 16), lambda out: llmkern.flash_attn_func(x, x, x, out=out)),
        (new(1, 1, 1, 16), lambda out: llmkern.apply_rotary_emb(out, cos, cos, inplace=True)),
        (new(1, 1, 1, 16), lambda out: llmkern.merge_attn_states(x, lse, x, lse, out=out)),
        (
            new(1, 1, 1, 16),
            lambda out: llmkern.write_kv_cache(x[0], x[0], cache, out, new(1).long() - 1),
        ),
        (
            new(1, 1, 1, 16),
            lambda out: llmkern.flash_attn_with_kvcache(x, out, cache, x, x, cache_seqlens=0),
        ),
        (new(1, 8, dtype=torch.int8), lambda out: llmkern.quantize(cos, torch.int8, out=out)),
        (new(16, 16), lambda out: llmkern.scaled_mm(a, a.T, one, one, torch.half, out=out)),
    ]


def test_autograd_notices_every_write_in_place(place):
    for target, write in writes(place.device):
        for _ in range(2):
            loss = (torch.ones((), device=place.device, requires_grad=True) * target).sum()
            write(target)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


def test_the_kernels_have_the_ops_own_list_of_arguments():
    written = subprocess.check_output([sys.executable, REPOSITORY / "ci/attention-arguments"])
    assert written == (REPOSITORY / "csrc/attention/arguments.h").read_bytes()
