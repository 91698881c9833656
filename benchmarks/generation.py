"""Tokens a second of a transformers model, with llmkern's attention and with its own.

    python benchmarks/generation.py [--json] [--save FILE]

The model is Gemma-3-12B's text model with random weights, so nothing is downloaded. It takes a GPU
with 40 GB. Needs llmkern's extra `transformers`.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers

from llmkern.bench import files, platform
from llmkern.bench.clocks import HostClock
from llmkern.engines.transformers import register
from llmkern.toolchain.display import exiting_on_error

IMPLEMENTATIONS = "sdpa", "llmkern"
GEMMA_3_12B = {
    "num_hidden_layers": 48,
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "sliding_window": 1024,
    "vocab_size": 262208,
}
TINY = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 16,
    "vocab_size": 64,
}
# Sequences, tokens in each prompt, and tokens to generate.
WORKLOADS = (1, 8192, 33), (8, 2048, 33)
TINY_WORKLOADS = ((2, 24, 3),)
REPEATS = 3
# Rounding differences grow from layer to layer. Unrelated logits would differ by 1.4.
MOST_DIFFERENCE = 0.25


def make_model(sizes: dict, device: torch.device) -> transformers.PreTrainedModel:
    config = transformers.Gemma3TextConfig(**sizes, eos_token_id=None, tie_word_embeddings=False)
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def measure(model, clock: HostClock, batch: int, prompt: int, new: int) -> dict:
    tokens = torch.randint(3, model.config.vocab_size, (batch, prompt), device=clock.device)
    generate = partial(
        model.generate, tokens, attention_mask=torch.ones_like(tokens), do_sample=False
    )
    rates, logits = {}, []
    for name in IMPLEMENTATIONS:
        model.set_attn_implementation(name)
        # This also warms up every length, for each of which cuDNN builds a plan.
        warm = generate(max_new_tokens=new, output_logits=True, return_dict_in_generate=True)
        logits.append(warm.logits[0].float())
        del warm
        first, every = (
            median(clock.time_eagerly(partial(generate, max_new_tokens=n)) for _ in range(REPEATS))
            for n in (1, new)
        )
        rates[name] = {
            "prefill": batch * prompt / first,
            "decode": batch * (new - 1) / (every - first),
        }
    difference = float((logits[1] - logits[0]).norm() / logits[0].norm())
    return {"batch": batch, "prompt": prompt, "logits_difference": difference, "rates": rates}


def show(report: dict) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    print(report["notice"] or f"Gemma-3-12B on {report['device']}", f"({versions})")
    for workload in report["workloads"]:
        shape = f"{workload['batch']} x {workload['prompt']} tokens"
        print(f"{shape}; the first logits differ by {workload['logits_difference']:.2g}")
        for name, rate in workload["rates"].items():
            print(f"  {name:<8} prefill {rate['prefill']:8.0f}/s   decode {rate['decode']:7.1f}/s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", action="store_true", help="print JSON, and nothing else")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the JSON here")
    parser.add_argument(
        "--rehearse", metavar="cpu|SM", help="run a tiny model without a GPU; this measures nothing"
    )
    arguments = parser.parse_args()

    register()
    with exiting_on_error(), platform.opened(arguments.rehearse) as (where, clock):
        sizes, workloads = (GEMMA_3_12B, WORKLOADS) if where.measured else (TINY, TINY_WORKLOADS)
        model = make_model(sizes, clock.device)
        report = {
            "notice": where.notice,
            "device": where.device,
            "versions": where.versions | {"transformers": transformers.__version__},
            "workloads": [measure(model, clock, *workload) for workload in workloads],
        }
    if arguments.save:
        files.save(report, arguments.save)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        show(report)
    if not all(each["logits_difference"] <= MOST_DIFFERENCE for each in report["workloads"]):
        sys.exit(f"Error: the two attentions' logits differ by more than {MOST_DIFFERENCE}.")


if __name__ == "__main__":
    main()
