"""How attention meets autograd, whichever path computes it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import llmkern
from llmkern.errors import ArgumentError
from llmkern.ops.torch_path import weights
from support.attention import Case, Data, ints
from support.rotary import tables


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def test_the_pytorch_path_agrees_with_finite_differences():
    def attend(q, k, v):
        torch.manual_seed(0)
        options = {"softcap": 2.0, "window_size": (3, 1), "alibi_slopes": torch.ones(2) / 4}
        return llmkern.flash_attn_func(q, k, v, 0.3, **options)

    operands = leaves((1, 4, 2, 3), (1, 6, 1, 3), (1, 6, 1, 3))
    assert torch.autograd.gradcheck(attend, operands, fast_mode=True)


def test_the_pytorch_path_differentiates_strip_by_strip(monkeypatch):
    monkeypatch.setattr(weights, "_SCORES_AT_ONCE", 3000)
    case = Case((150,), (170,), dim=8, window=(90, 3), mask=torch.bool, dropout=0.2, sinks=True)
    case.check_gradients("cpu")
    largest = 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            nonlocal largest
            result = func(*args, **(kwargs or {}))
            largest = max(largest, result.numel() if torch.is_tensor(result) else 0)
            return result

    def watched(*arguments):
        with Watch():
            differentiate(*arguments)

    path = llmkern.ops.torch_path.attention
    differentiate = path._differentiate_sequence
    monkeypatch.setattr(path, "_differentiate_sequence", watched)
    llmkern.flash_attn_func(*leaves(*3 * [(1, 200, 1, 8)]), 0.1).sum().backward()
    assert 0 < largest <= 3000


@pytest.mark.parametrize("varlen", [False, True])
def test_the_packed_functions_give_the_unpacked_results_and_gradients(varlen):
    (qkv,) = leaves((9, 3, 2, 8) if varlen else (2, 9, 3, 2, 8))
    q, kv, starts = qkv.select(-3, 0), qkv.narrow(-3, 1, 2), ints([0, 4, 9])
    options = 0.0, 0.3, True, (2, -1), 5.0, torch.ones(2)
    if varlen:
        results = (
            llmkern.flash_attn_varlen_func(*qkv.unbind(-3), starts, starts, 5, 5, *options),
            llmkern.flash_attn_varlen_qkvpacked_func(qkv, starts, 5, *options),
            llmkern.flash_attn_varlen_kvpacked_func(q, kv, starts, starts, 5, 5, *options),
        )
    else:
        results = (
            llmkern.flash_attn_func(*qkv.unbind(-3), *options),
            llmkern.flash_attn_qkvpacked_func(qkv, *options),
            llmkern.flash_attn_kvpacked_func(q, kv, *options),
        )
    pairs = [(out, *torch.autograd.grad(out.square().sum(), qkv)) for out in results]
    torch.testing.assert_close(pairs[1:], 2 * pairs[:1], rtol=0, atol=0)


def test_a_packed_tensor_of_the_wrong_shape_is_named():
    with pytest.raises(ArgumentError, match=r"qkv must have shape \(batch, tokens, 3,"):
        llmkern.flash_attn_qkvpacked_func(torch.ones(1, 5, 2, 2, 8))


def test_a_given_output_carries_the_gradient():
    operands = leaves(*3 * [(1, 5, 2, 8)])
    out = torch.empty(1, 5, 2, 8, dtype=torch.float64)
    assert llmkern.flash_attn_func(*operands, out=out) is out
    expected = torch.autograd.grad(llmkern.flash_attn_func(*operands).sum(), operands)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), operands), expected)


@pytest.mark.parametrize(
    ("options", "wanting", "message"),
    [
        ({"layout": "paged"}, "q", "paged or FP8"),
        ({"fp8": True}, "q", "paged or FP8"),
        ({"layout": "cache"}, "k_cache", "KV cache"),
        ({"layout": "decode"}, "q", "KV cache"),
        ({"mask": torch.float32}, "attn_mask", "attn_mask requires a gradient"),
        ({"alibi": True}, "alibi_slopes", "alibi_slopes requires a gradient"),
    ],
)
def test_a_gradient_that_does_not_exist_is_an_error_in_the_backward_pass(options, wanting, message):
    data = Data(Case((1,), (20,), **options))
    function, arguments = data.call()
    arguments[wanting].requires_grad_()
    out, lse = function(**arguments)
    data.assert_accurate(out, lse)
    for result in out, lse:
        with pytest.raises(NotImplementedError, match=message):
            result.sum().backward()


def test_a_second_derivative_is_an_error():
    q, k, v = leaves(*3 * [(1, 5, 2, 8)])
    (dq,) = torch.autograd.grad(llmkern.flash_attn_func(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="has no gradient"):
        dq.sum().backward()


def layer(qkv, cos, sin):
    q, k, v = qkv.unbind(2)
    q = llmkern.apply_rotary_emb(q, cos, sin)
    return llmkern.flash_attn_func(q, k, v, 0.3, causal=True, sinks=qkv[0, 0, 0, :, 0].float())


@pytest.mark.parametrize("tool", ["checkpoint", "compile"])
def test_torchs_tools_give_the_same_gradients_under_dropout(tool):
    arguments = *leaves((2, 20, 3, 2, 8), dtype=torch.float32), *tables(20, 4, torch.float32)
    wrapped = {
        "checkpoint": lambda *given: checkpoint(layer, *given, use_reentrant=False),
        "compile": torch.compile(layer, fullgraph=True, backend="aot_eager"),
    }
    gradients = []
    for function in layer, wrapped[tool]:
        torch.manual_seed(0)
        gradients += torch.autograd.grad(function(*arguments).square().sum(), arguments[0])
    torch.testing.assert_close(*gradients)
