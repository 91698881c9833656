"""A program that knows nothing of llmkern: transformers with flash_attention_2, against eager.

Its argument is a device. On the CPU, torch is made to say that there is a GPU.
"""

import copy
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, utils

DEVICE = sys.argv[1]
ON_GPU = DEVICE != "cpu"
# On a GPU, eager attention in the same 16 bits says how much error is rounding.
DTYPE = torch.float16 if ON_GPU else torch.float32
SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 12, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
}


def load(family, attention, dtype):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    weights = AutoModelForCausalLM.from_config(copy.deepcopy(config)).half().state_dict()
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype)
    model.load_state_dict(weights)
    assert model.config._attn_implementation == attention
    return model.to(DEVICE)


def step(model, **batch):
    """The gradients of one step of training, and the logits after it."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.train()(**batch, use_cache=False).loss.backward()
    gradients = torch.cat([each.grad.flatten() for each in model.parameters()])
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        return gradients, model(**batch, use_cache=False).logits[batch["labels"] >= 0]


def agree(what, got, exact, rounded):
    error, allowed = ((each.float() - exact).norm() / exact.norm() for each in (got, rounded))
    print(f"{what}: error {error:.1e}, eager in {DTYPE} {allowed:.1e}")
    assert error <= 2 * allowed + 1e-5, what


def check(family):
    flash, exact, rounded = models = [
        load(family, "flash_attention_2", DTYPE),
        load(family, "eager", torch.float32),
        load(family, "eager", DTYPE),
    ]
    tokens = torch.randint(3, 256, (3, 40)).to(DEVICE)
    mask = (torch.arange(40) >= torch.tensor([[0], [9], [33]])).long().to(DEVICE)

    made = flash.eval().generate(
        tokens,
        attention_mask=mask,
        max_new_tokens=6,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
    )
    seen = torch.cat((mask, torch.ones_like(mask[:, :5])), 1)
    places = {"attention_mask": seen, "position_ids": (seen.cumsum(1) - 1).clamp(min=0)}
    with torch.no_grad():
        eager = [m(made.sequences[:, :-1], **places).logits[:, -6:] for m in (exact, rounded)]
    agree(f"{family} generates", torch.stack(made.logits, 1), *eager)

    padded = mask.flip(1)
    batches = {
        "full": {"labels": tokens},
        "padded": {"labels": tokens.where(padded == 1, -100), "attention_mask": padded},
        "packed": {"labels": tokens[:1], "position_ids": torch.arange(40)[None].to(DEVICE) % 25},
    }
    for kind, batch in batches.items():
        results = [step(m, input_ids=tokens[: len(batch["labels"])], **batch) for m in models]
        for what, three in zip(("gradients", "logits"), zip(*results, strict=True), strict=True):
            agree(f"{family} {kind} {what}", *three)


if not ON_GPU:
    # transformers asks once, and remembers.
    real, torch.cuda.is_available = torch.cuda.is_available, lambda: True
    assert utils.is_torch_cuda_available()
    torch.cuda.is_available = real
for name in FAMILIES:
    check(name)
assert "llmkern.ops.attention.flash" in sys.modules
