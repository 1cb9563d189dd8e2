"""Time and peak memory of packing a model while it loads. Needs Linux, for /proc.

python benchmarks/quantize_at_load.py [--model NAME] [--format q4_k_m] [--dtype float32]
"""

import argparse
import re
import threading
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

import torch_metalq as mq


def own_bytes() -> int:
    """Resident memory, mapped files aside."""
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--format", default="q4_k_m")
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()

    # Downloads, imports and the encoders' build are not what is measured.
    folder = snapshot_download(arguments.model, allow_patterns=["*.json", "*.safetensors"])
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    largest = 4 * max(parameter.numel() for parameter in outline.parameters())
    mq.quantize(torch.ones(1, 32), "q4_0")
    config = mq.MetalQConfig(arguments.format)

    samples, done = [own_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(own_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=arguments.dtype
    )
    seconds = time.perf_counter() - start
    done.set()
    packed = sum(parameter.nbytes for parameter in model.parameters())
    print(
        f"{seconds:.1f} s on {torch.get_num_threads()} threads; "
        f"peak {(max(samples) - samples[0]) / 1e6:.0f} MB, for {packed / 1e6:.0f} MB of weights "
        f"whose largest tensor is {largest / 1e6:.0f} MB in float32"
    )


if __name__ == "__main__":
    main()
