"""The stand-in's modules that need no kernel. tests/kernels/test_stand_in.py has the others."""

import re
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from llmkern.bench.attention import peers
from llmkern.provide.flash_attn import MODULES, cross_entropy
from support import REPOSITORY
from support.stand_in import stand_in  # noqa: F401

pytestmark = pytest.mark.usefixtures("stand_in")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_each_module_imports_and_has_the_names_that_the_docs_list():
    text = (REPOSITORY / "docs/flash-attn.md").read_text()
    rows = re.findall(r"^\| (`flash_attn.*?) \| (.*?)(?:`flash_attn_gpu`.*)? \|", text, re.M)
    listed = {module for modules, _ in rows for module in re.findall(r"`(.*?)`", modules)}
    assert listed == {name for name in MODULES if MODULES[name]}
    for modules, names in rows:
        for module in map(import_module, re.findall(r"`(.*?)`", modules)):
            assert not set(re.findall(r"`(\w{10,})`", names)) - set(vars(module))
    assert import_module("flash_attn").__version__ >= "2.7.0"


@pytest.mark.parametrize(
    "statement",
    [
        "import flash_attn.models.gpt",
        "from flash_attn import cute",
        "from flash_attn.ops.triton.mlp import fused_mlp",
        "from flash_attn.ops.fused_dense import ColumnParallelLinear",
        "from flash_attn_interface import get_scheduler_metadata",
    ],
)
def test_anything_else_says_what_this_package_is(statement):
    with pytest.raises(ModuleNotFoundError, match="is llmkern's stand-in for flash-attn, and has"):
        exec(statement)


def test_a_program_that_only_looks_is_told_no():
    assert find_spec("flash_attn.flash_attn_triton_amd") is None
    assert not hasattr(import_module("flash_attn.flash_attn_interface"), "flash_attn_cuda")
    with pytest.raises(ModuleNotFoundError, match="No module named"):
        import_module("json.flash_attn")


def test_bench_does_not_take_it_for_a_peer():
    with pytest.raises(NotImplementedError, match="own stand-in"):
        peers.flash_attn(None, None, None, None, module="flash_attn")


def test_padding_goes_and_comes_back():
    padding = import_module("flash_attn.bert_padding")
    x = torch.randn(3, 4, 2, 5, requires_grad=True)
    mask = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 0]])
    unused = torch.tensor([[0, 0, 0, 1], [0] * 4, [0] * 4])
    tokens, indices, bounds, longest, used = padding.unpad_input(x, mask, unused)
    assert (indices.tolist(), longest) == ([1, 2, 3, 8, 9, 10], 3)
    assert_close((bounds, used), (torch.tensor([0, 3, 3, 6]).int(), torch.tensor([2, 0, 3]).int()))
    kept = (mask + unused)[..., None, None].expand_as(x).float()
    (back := padding.pad_input(tokens, indices, 3, 4)).sum().backward()
    assert_close((back, x.grad), (x * kept, kept))

    lengths = torch.tensor([[1, 2, 0, 0], [0] * 4, [4, 0, 0, 0]])
    _, indices, bounds, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), bounds.tolist()) == ([0, 1, 2, 8, 9, 10, 11], [0, 1, 3, 7])
    assert longest == 4


def test_xpos_makes_a_logit_decay_with_distance_alone():
    module = import_module("flash_attn.layers.rotary").RotaryEmbedding(2, scale_base=4)
    q, k, _ = module(torch.ones(1, 9, 3, 1, 2))[0, :, :, 0].unbind(1)
    distance = torch.arange(9.0)[:, None] - torch.arange(9)
    assert_close(q @ k.T, 2 * distance.cos() * (0.4 / 1.4) ** (distance / 4))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("smoothing", "scale", "z"), [(0, 1, 0), (0.2, 0.7, 0.01)])
def test_cross_entropy_agrees_with_torch(smoothing, scale, z, in_place, monkeypatch):
    monkeypatch.setattr(cross_entropy, "_LOGITS_AT_ONCE", 40)
    logits = torch.randn(10, 13, requires_grad=True)
    labels = torch.randint(13, (10,)).index_fill(0, torch.tensor([2, 9]), -100)
    z_loss = z * (scale * logits[labels >= 0]).logsumexp(1).square().mean()
    loss = functional.cross_entropy(scale * logits, labels, label_smoothing=smoothing) + z_loss
    module = import_module("flash_attn.losses.cross_entropy").CrossEntropyLoss(
        -100, "mean", smoothing, scale, z, in_place, return_z_loss=True
    )
    results = module(given := logits.clone(), labels)
    assert_close(results, (loss, z_loss))
    assert_close(*(torch.autograd.grad(each, logits) for each in (results[0], loss)))
    assert torch.equal(given, logits) != in_place


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_a_norm_takes_the_sum_of_all_its_inputs(kind):
    function = getattr(import_module("flash_attn.ops.triton.layer_norm"), f"{kind}_norm_fn")
    (x, x1, residual), (weight, bias, weight1) = torch.randn(3, 2, 50, 16), torch.randn(3, 16)
    y, y1, total, kept, kept1 = function(
        *(x, weight, bias, residual, x1, weight1),
        dropout_p=0.25,
        prenorm=True,
        zero_centered_weight=True,
        return_dropout_mask=True,
    )
    assert kept.float().mean() == pytest.approx(0.75, abs=0.05)
    assert_close(total, (x * kept + x1 * kept1) / 0.75 + residual)
    centred = total - total.mean(-1, True) * (kind == "layer")
    normed = centred * (centred.square().mean(-1, True) + 1e-6).rsqrt()
    assert_close((y, y1), (normed * (weight + 1) + bias, normed * (weight1 + 1)))


def test_the_older_norms_keep_their_dtypes_and_drop_only_in_training():
    norms = import_module("flash_attn.ops.rms_norm")
    x = torch.randn(50, 16).bfloat16()
    expected = functional.rms_norm(x.float(), [16], eps=1e-5).bfloat16()
    module = norms.DropoutAddRMSNorm(16, prenorm=True, p=0.5, residual_in_fp32=True)
    assert not module(x)[1].all()
    assert_close((*module.eval()(x), norms.RMSNorm(16)(x)), (expected, x.float(), expected))
    two = torch.full((16,), 2.0)
    results = norms.dropout_add_rms_norm(x, None, two, None, 0, 1e-5, None, two, True, False, True)
    assert_close(results, (2 * expected, 2 * x, torch.ones_like(x).byte()))


def test_the_linear_layers_have_flash_attns_weights_and_results():
    dense, x = import_module("flash_attn.ops.fused_dense"), torch.randn(3, 4)
    layer = dense.FusedDense(4, 5, return_residual=True)
    assert_close(layer(x), (x @ layer.weight.T + layer.bias, x))
    mlp = dense.FusedMLP(4, bias2=False, activation="sqrelu")
    assert list(mlp.state_dict()) == ["fc1.weight", "fc1.bias", "fc2.weight"]
    assert_close(mlp(x), mlp.fc2(mlp.fc1(x).clamp(min=0) ** 2))
