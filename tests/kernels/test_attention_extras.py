"""attn_mask and dropout in the forward pass. test_attention_backward.py has their gradients."""

import pytest
import torch

import llmkern
from llmkern.errors import KernelUnavailableError
from llmkern.ops.torch_path.dropout import philox
from support.attention import Case

pytestmark = pytest.mark.places("cpu", "sm80", "gpu", full=["sm90", "sm120"], kernel="fa2_extras")


def weights(place, batch, heads, dropout_p, keys=128):
    """Equal logits and values that are the identity show each weight, here over 1 / keys."""
    q = torch.zeros(batch, 100, heads, keys, dtype=torch.half, device=place.device)
    v = torch.eye(keys).to(q)[None, :, None].repeat(batch, 1, 1, 1)
    out, _, signed = llmkern.flash_attn_func(q, v, v, dropout_p, return_attn_probs=True)
    return keys * out.transpose(1, 2).float().cpu(), signed.cpu()


@pytest.mark.parametrize("rate", [0.01, 0.17, 0.9])
def test_dropout_has_its_rate_and_its_gain_and_reports_its_mask(place, rate):
    torch.manual_seed(0)
    seen, signed = weights(place, 2, 2, rate)
    assert torch.equal(seen > 0, signed > 0)
    torch.testing.assert_close(seen, (signed > 0) / (1 - rate), rtol=1e-3, atol=0)
    deviation = (rate * (1 - rate) / seen.numel()) ** 0.5
    assert abs((seen == 0).float().mean() - rate) < 4 * deviation


def test_dropout_follows_torchs_generator_and_repeats_no_pattern(place):
    torch.manual_seed(1)
    signs = torch.stack([weights(place, 2, 2, 0.5)[0] - 1 for _ in range(2)])
    torch.manual_seed(1)
    assert torch.equal(weights(place, 2, 2, 0.5)[0] - 1, signs[0])
    # Between calls, sequences, heads, and the queries and keys that are near or share a draw.
    for axis, distance in (0, 1), (1, 1), (2, 1), (3, 1), (3, 8), (3, 64), (4, 1), (4, 8), (4, 64):
        assert (signs * signs.roll(distance, axis)).mean().abs() < 6 * signs.numel() ** -0.5


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ((0, 0, 0), (0xFF1DAE59, 0x6CD10DF2)),
        ((0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF), (0x2C3F628B, 0xAB4FD7AD)),
        ((0x243F6A88, 0x85A308D3, 0x13198A2E), (0xDD7CE038, 0xF62A4C12)),
    ],
)
def test_the_generator_gives_philoxs_published_answers(words, expected):
    assert tuple(map(int, philox(*torch.tensor(words)))) == expected


@pytest.mark.hardware
def test_each_replay_of_a_graph_drops_other_weights_in_both_directions(place):
    q = torch.zeros(1, 64, 1, 64, dtype=torch.half, device=place.device)
    identity, graph = torch.eye(64).to(q)[None, :, None], torch.cuda.CUDAGraph()

    def step():
        v = identity.clone().requires_grad_()
        out = llmkern.flash_attn_func(q, q, v, 0.5)
        return out.detach(), *torch.autograd.grad(out, v, identity)

    step()
    with torch.cuda.graph(graph):
        out, dv = step()
    masks = []
    for _ in range(2):
        graph.replay()
        assert torch.equal(out[0, :, 0], dv[0, :, 0].T)
        masks.append(out > 0)
    assert not torch.equal(*masks)


@pytest.mark.parametrize("mask", [torch.bool, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("layout", "dim"), [("dense", 64), ("varlen", 200), ("paged", 80)])
def test_a_mask_applies_on_top_of_the_other_options(place, mask, layout, dim):
    queries = (70, 70) if layout == "dense" else (70, 1)
    options = {"dim": dim, "dtype": torch.bfloat16, "causal": True, "softcap": 5.0, "mask": mask}
    Case(queries, (67, 150), layout, **options).check(place.device)


@pytest.mark.parametrize("shape", [(32, 70), (2, 1, 1, 70), (3, 32, 1), (1, 1)])
def test_a_mask_broadcasts_and_may_be_any_view(place, shape):
    """The queries fill their warps: rows of padding may change when a softmax rescales."""
    q, k = (torch.randn(2, n, 3, 64, device=place.device).half() for n in (32, 70))
    mask = torch.randn(shape[::-1], device=place.device).permute(*reversed(range(len(shape))))
    whole = mask.expand(2, 3, 32, 70).contiguous()
    results = (
        llmkern.flash_attn_func(q, k, k, attn_mask=each, return_softmax_lse=True)
        for each in (mask, whole)
    )
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_lowest_finite_bias_hides_a_key_even_from_a_row_that_has_no_other(place, dtype):
    qkv = torch.randn(1, 20, 3, 1, 64, device=place.device).half().requires_grad_()
    sees = torch.ones(20, 20, dtype=torch.bool, device=place.device).tril(-3)
    bias = torch.where(sees, 0, torch.finfo(dtype).min).to(dtype)
    results = []
    for mask in sees, bias:
        out = llmkern.flash_attn_qkvpacked_func(qkv, attn_mask=mask)
        results.append((out, *torch.autograd.grad(out.sum(), qkv)))
        assert not out[:, :3].any()
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.places("sm80")
def test_only_calls_with_extras_get_their_kernel(place):
    q = torch.ones(1, 70, 1, 64, dtype=torch.half)

    def kernels(**options):
        return llmkern.explain_attention(llmkern.flash_attn_func, q, q, q, **options).kernels

    assert kernels() == ("fa2",)
    assert kernels(dropout_p=0.1) == kernels(attn_mask=q[0, :1, 0, :1]) == ("fa2_extras",)
    with pytest.raises(KernelUnavailableError, match="decode does not take dropout"):
        kernels(dropout_p=0.1, backend="decode")
