"""The time and the peak memory of loading a model onto the CPU, beyond the imports.

python -m torch_metalq._measure.loading MODEL.gguf [--rounds 3]
python -m torch_metalq._measure.loading FLOAT_MODEL [--format q4_k_m] [--dtype float32]

A float model is packed as it loads. That needs Linux, to leave its mapped files out of the peak.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from .. import MetalQConfig, load_gguf, quantize
from .._gguf import open_gguf
from .._hf.source import Source
from .._quantize.survey import parameter_bytes
from .memory import in_new_process, peak_bytes, unmapped_growth
from .subject import Subject
from .timing import medians, seconds_each

_CPU = torch.device("cpu")


def _gguf_round(path: str) -> tuple[float, float, int]:
    """Seconds, the processor's seconds, and bytes."""
    processor, before = time.process_time(), peak_bytes()
    seconds = seconds_each([partial(load_gguf, path, device=_CPU)], _CPU)
    return seconds, time.process_time() - processor, peak_bytes() - before


def _measure_gguf(path: str, count: int) -> None:
    # The first fills the page cache.
    _, *rounds = (in_new_process(partial(_gguf_round, path)) for _ in range(1 + count))
    seconds, processor, _ = medians(rounds)
    peak = max(growth for *_, growth in rounds)
    size = sum(shard.stat().st_size for shard in open_gguf(path).paths)
    print(f"{path}: {size / 1e6:.0f} MB, from the page cache")
    print(f"loading  {seconds:.2f} s ({processor:.2f} s of processor time)")
    print(f"peak     {peak / 1e6:.0f} MB beyond the imports, {peak / size:.3f}x the file")


def _measure_packing(name: str, format: str, dtype: str) -> None:
    # Downloads, imports and the encoders' build are not what is measured.
    if not Path(name).is_dir():
        name = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    outline = Subject(name, False, _CPU, torch.float32).outline()
    largest = max(parameter.nbytes for parameter in outline.parameters())
    quantize(torch.ones(1, 32), "q4_0")
    load = partial(outline.from_pretrained, quantization_config=MetalQConfig(format), dtype=dtype)
    models, times = [], []

    def timed() -> None:
        times.append(seconds_each([lambda: models.append(load(name))], _CPU))

    peak = unmapped_growth(timed)
    print(
        f"{times[0]:.1f} s on {torch.get_num_threads()} threads; peak {peak / 1e6:.0f} MB, for "
        f"{parameter_bytes(models[0]) / 1e6:.0f} MB of weights whose largest tensor is "
        f"{largest / 1e6:.0f} MB in float32"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--format", default="q4_k_m")
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    if Source.named(arguments.model).is_gguf:
        _measure_gguf(arguments.model, arguments.rounds)
    else:
        _measure_packing(arguments.model, arguments.format, arguments.dtype)


if __name__ == "__main__":
    main()
