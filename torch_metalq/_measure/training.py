"""The time and the peak memory of a LoRA step with checkpointing, packed and in float.

python -m torch_metalq._measure.training [--shape llama-3-8b] [--tokens 2048] [--json FILE]

The weights are random. A step is a forward and a backward pass and AdamW's update, with an adapter
on every linear layer and on any experts. It needs the peft package.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from .._base.text import format_table
from .._device import device_for, present_device
from .._formats.recipes import DEFAULT_RECIPE
from .._quantize.survey import parameter_bytes
from .report import write_study
from .subject import SHAPES, Subject
from .tables import Row, training_rows
from .timing import medians, seconds_each

_STACKS = ("experts.gate_up_proj", "experts.down_proj")


class Training:
    """A model with an adapter, its optimizer, and a batch."""

    def __init__(self, model: Any, tokens: int, rank: int) -> None:
        self.weight_bytes = parameter_bytes(model)
        vocabulary = model.config.get_text_config().vocab_size
        self._ids = torch.randint(vocabulary, (1, tokens), device=model.device)
        has_experts = any(name.endswith(_STACKS) for name, _ in model.named_parameters())
        stacks = list(_STACKS) if has_experts else None
        config = LoraConfig(r=rank, target_modules="all-linear", target_parameters=stacks)
        self._dtype = model.dtype
        self._model = get_peft_model(model, config).train()
        model.gradient_checkpointing_enable()
        self._optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        self.losses: list[torch.Tensor] = []

    def step(self) -> None:
        # As in `Trainer`, which casts the adapter's float32 products down.
        with torch.autocast(self._ids.device.type, self._dtype):
            loss = self._model(self._ids, labels=self._ids, use_cache=False).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.losses.append(loss.detach())

    def peak_bytes(self) -> int:
        """Of every tensor: weights, adapter, optimizer, activations and logits."""
        self.step()
        state = sum(t.nbytes for each in self._optimizer.state.values() for t in each.values())
        held = parameter_bytes(self._model) + int(state)
        return held + device_for(self._ids.device).peak_growth(self.step)


def measure_training(subject: Subject, format: str, tokens: int, rank: int, rounds: int) -> Row:
    """The two models take turns, because the host limits a step and its pace drifts."""
    device = subject.device
    with device_for(device).current():
        models = {format: subject.packed(format)[0], "bfloat16": subject.in_float()}
        runs = [Training(model, tokens, rank) for model in models.values()]
        peaks = [run.peak_bytes() for run in runs]
        times = medians([[seconds_each([run.step], device) for run in runs] for _ in range(rounds)])
    if not all(torch.stack(run.losses).isfinite().all() for run in runs):
        raise ValueError("a loss is not finite, so these steps are not those of real training")
    results = [
        {"weights": name, "seconds": seconds, "peak_bytes": peak, "weight_bytes": run.weight_bytes}
        for name, run, peak, seconds in zip(models, runs, peaks, times, strict=True)
    ]
    sizes = {"shape": subject.name, "layers": subject.layers, "tokens": tokens, "rank": rank}
    return {**sizes, "rounds": rounds, "results": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--format", default=DEFAULT_RECIPE)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--device")
    parser.add_argument("--json", type=Path, metavar="FILE")
    given = parser.parse_args()
    subject = Subject(given.shape, True, present_device(given.device), torch.bfloat16, given.layers)
    report = measure_training(subject, given.format, given.tokens, given.rank, given.rounds)
    print(format_table(training_rows(report), "<>>>"), flush=True)
    write_study(given.json, subject.device, report)


if __name__ == "__main__":
    main()
