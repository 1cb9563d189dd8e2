"""The time and the peak memory of a LoRA step with checkpointing, packed and in float.

python -m torch_metalq._measure.training [--shape llama-3-8b] [--tokens 2048] [--json FILE]

The weights are random. A step is a forward and a backward pass and AdamW's update, with an adapter
on every linear layer and on any experts. It needs the peft package.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from .._base.text import dtype_name, format_bytes, format_table
from .._device import device_for, present_device
from .._formats.recipes import DEFAULT_RECIPE
from .._quantize.survey import parameter_bytes
from .report import machine_facts
from .subject import SHAPES, Subject
from .tables import Row
from .timing import seconds_each

_STACKS = ("experts.gate_up_proj", "experts.down_proj")


def measure_step(model: Any, tokens: int, rank: int, rounds: int) -> Row:
    """The peak counts every tensor: weights, adapter, optimizer, activations and logits."""
    device, weights = model.device, parameter_bytes(model)
    ids = torch.randint(model.config.get_text_config().vocab_size, (1, tokens), device=device)
    stacks = [name for name, _ in model.named_parameters() if name.endswith(_STACKS)]
    model.gradient_checkpointing_enable()
    settings: dict[str, Any] = {"target_parameters": list(_STACKS)} if stacks else {}
    model = get_peft_model(
        model, LoraConfig(r=rank, target_modules="all-linear", **settings)
    ).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    losses = []

    def step() -> None:
        # As in `Trainer`, which casts the adapter's float32 products down.
        with torch.autocast(device.type, model.dtype, enabled=model.dtype != torch.float32):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    step()
    state = sum(t.nbytes for each in optimizer.state.values() for t in each.values())
    peak = parameter_bytes(model) + state + device_for(device).peak_growth(step)
    seconds = statistics.median(seconds_each([step], device) for _ in range(rounds))
    if not torch.stack(losses).isfinite().all():
        raise ValueError("the loss is not finite, so these steps are not those of real training")
    return {"seconds": seconds, "peak_bytes": peak, "weight_bytes": weights}


def measure_training(subject: Subject, format: str, tokens: int, rank: int, rounds: int) -> Row:
    makers = {
        format: lambda: subject.packed(format)[0],
        dtype_name(subject.dtype): subject.in_float,
    }
    results = []
    for name, make in makers.items():
        with device_for(subject.device).current():
            results.append({"weights": name, **measure_step(make(), tokens, rank, rounds)})
        device_for(subject.device).release()
    sizes = {"shape": subject.name, "layers": subject.layers, "tokens": tokens, "rank": rank}
    return {"machine": machine_facts(subject.device), **sizes, "results": results}


def training_rows(report: Row) -> list[tuple[str, ...]]:
    usual = report["results"][-1]["seconds"]
    return [
        ("Weights", "Step", "Against float", "Peak memory"),
        *(
            (
                *(row["weights"], f"{1000 * row['seconds']:.0f} ms"),
                *(f"{row['seconds'] / usual:.2f}x", format_bytes(row["peak_bytes"])),
            )
            for row in report["results"]
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--format", default=DEFAULT_RECIPE)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--device")
    parser.add_argument("--json", type=Path, metavar="FILE")
    given = parser.parse_args()
    subject = Subject(given.shape, True, present_device(given.device), torch.bfloat16, given.layers)
    report = measure_training(subject, given.format, given.tokens, given.rank, given.rounds)
    print(format_table(training_rows(report), "<>>>"), flush=True)
    if given.json:
        given.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
