"""Eager tokens/s of a packed model beside the same model in float32.

python benchmarks/generation.py [--model NAME] [--format q4_0 ...] [--device cpu]
"""

import argparse
import copy
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

import torch_metalq as mq

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 256, 64, 7


def seconds_to_generate(model: PreTrainedModel, ids: torch.Tensor, count: int) -> float:
    start = time.perf_counter()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=count,
        max_new_tokens=count,
        do_sample=False,
    )
    output.cpu()
    return time.perf_counter() - start


def speeds(model: PreTrainedModel, ids: torch.Tensor) -> tuple[float, float]:
    """Prefill and decode tokens/s. The first new token comes with the prefill."""
    prefill = seconds_to_generate(model, ids, 1)
    decode = seconds_to_generate(model, ids, 1 + NEW_TOKENS) - prefill
    return PROMPT_TOKENS / prefill, NEW_TOKENS / decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", nargs="+", default=["q4_0", "q8_0"])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    original = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    models = {"float32": original.to(arguments.device)}
    for format in arguments.format:
        models[format] = copy.deepcopy(original)
        mq.quantize_model(models[format], format)
    ids = torch.randint(original.config.vocab_size, (1, PROMPT_TOKENS), device=arguments.device)

    # The models take turns, so that a slow spell of the machine meets them all. Round 0 warms up.
    with torch.inference_mode():
        rounds = [[speeds(model, ids) for model in models.values()] for _ in range(1 + ROUNDS)]
    medians = [
        [statistics.median(column) for column in zip(*results, strict=True)]
        for results in zip(*rounds[1:], strict=True)
    ]
    print(f"{arguments.model} on {arguments.device}, {torch.get_num_threads()} threads")
    for name, (prefill, decode) in zip(models, medians, strict=True):
        print(
            f"{name:8} prefill {prefill:7.1f} tokens/s ({prefill / medians[0][0]:.2f}x)   "
            f"decode {decode:6.1f} tokens/s ({decode / medians[0][1]:.2f}x)"
        )


if __name__ == "__main__":
    main()
