"""Compares our quantizer with llama.cpp's, mlx-lm's and auto-round's, by held-out KL.

    python scripts/compare_quantizers.py MODEL REPORT.json --work FOLDER --calibrate FILE \
        --texts prose.txt code.txt

`llama-imatrix` and `llama-quantize` must be on the PATH, and auto-round installed. Every result is
scored by our kernels, and its size is that of its file of weights. A run that is repeated goes on
from where it stopped.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from typing import Any

import llama_cpp
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_metalq as mq
from torch_metalq._base.files import replacing_file
from torch_metalq._cli.text_files import read_text
from torch_metalq._measure.quality import Reference
from torch_metalq._quantize.calibration import DEFAULT_CALIBRATION_WINDOWS, token_windows

_TOKENS = 512
_RECIPES = ("Q4_K_M", "Q3_K_M")
# Here only our own two ways to calibrate are compared.
_SMALLEST_RECIPE = "IQ2_M"
_MLX_BITS = (5, 4, 3)


class Files:
    """Each is made at its first use."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._model, self._folder = arguments.model, arguments.work
        self._text, self._windows = arguments.calibrate, arguments.calibration_windows
        self._folder.mkdir(parents=True, exist_ok=True)

    def _made(self, name: str, command: Callable[[Path], list[Any]]) -> Path:
        path, partial_path = self._folder / name, self._folder / f"partial-{name}"
        if not path.exists():
            subprocess.run(list(map(str, command(partial_path))), check=True)
            partial_path.rename(path)
        return path

    def _ours(self, name: str, *flags: Any) -> Path:
        command = [sys.executable, "-m", "torch_metalq", "quantize", self._model]
        return self._made(f"{name}.gguf", lambda path: [*command, path, *flags])

    def _unquantized(self) -> Path:
        return self._ours("bf16", "--format", "bf16")

    def _imatrix(self) -> Path:
        source = ("-m", self._unquantized(), "-f", self._text)
        sizes = ("-c", _TOKENS, "--chunks", self._windows, "-t", torch.get_num_threads())
        return self._made(
            "imatrix.gguf", lambda path: ["llama-imatrix", *source, *sizes, "--no-ppl", "-o", path]
        )

    def _llama_quantized(self, name: str, recipe: str, *flags: Any) -> Path:
        start = ["llama-quantize", *flags, self._unquantized()]
        return self._made(f"{name}-{recipe}.gguf", lambda path: [*start, path, recipe])

    def llama_cpp(self, recipe: str) -> Path:
        return self._llama_quantized("llama.cpp", recipe, "--imatrix", self._imatrix())

    def llama_cpp_plain(self, recipe: str) -> Path:
        return self._llama_quantized("llama.cpp-plain", recipe)

    def mlx(self, bits: int) -> Path:
        start = [sys.executable, "-m", "mlx_lm", "convert", "--hf-path", self._model, "-q"]
        return self._made(
            f"mlx-{bits}", lambda path: [*start, "--q-bits", bits, "--mlx-path", path]
        )

    def auto_round(self, recipe: str) -> Path:
        """Without its tuning, as it advises for GGUF. It cuts each sample to one window."""
        tokenizer, samples = AutoTokenizer.from_pretrained(self._model), self._folder / "text.json"
        ids = tokenizer.encode(read_text(self._text, (self._windows + 1) * _TOKENS))
        starts = range(0, self._windows * _TOKENS, _TOKENS)
        samples.write_text(json.dumps([tokenizer.decode(ids[i : i + 2 * _TOKENS]) for i in starts]))
        command = [sys.executable, "-m", "auto_round", "--model", self._model, "--iters", 0]
        command += ["--dataset", samples, "--nsamples", self._windows, "--seqlen", _TOKENS]
        command += ["--format", f"gguf:{recipe.lower()}", "--output_dir"]
        (path,) = self._made(f"auto-round-{recipe}", lambda path: [*command, path]).rglob("*.gguf")
        return path

    def plain(self, recipe: str) -> Path:
        return self._ours(f"plain-{recipe}", "--format", recipe)

    def with_importance(self, recipe: str) -> Path:
        return self._ours(f"imatrix-{recipe}", "--format", recipe, "--imatrix", self._imatrix())

    def _calibrated(self, name: str, *flags: Any) -> Path:
        text = ("--calibrate", self._text, "--calibration-windows", self._windows)
        return self._ours(name, *flags, *text)

    def calibrated(self, recipe: str) -> Path:
        return self._calibrated(f"calibrated-{recipe}", "--format", recipe)

    def sized(self, name: str, like: Callable[[], Path]) -> Path:
        return self._calibrated(f"size-{name}", "--size", like().stat().st_size)

    def contenders(self) -> Iterator[tuple[str, str, Callable[[], Path]]]:
        for recipe in _RECIPES:
            theirs = partial(self.llama_cpp, recipe)
            yield "llama.cpp, imatrix", recipe, theirs
            yield "auto-round", recipe, partial(self.auto_round, recipe)
            yield "--size --calibrate", f"as {recipe}", partial(self.sized, recipe, theirs)
        # Our recipes are not quite as large as their namesakes.
        ours = partial(self.sized, "ours", partial(self.calibrated, _RECIPES[0]))
        yield "--size --calibrate", f"as our {_RECIPES[0].lower()}", ours
        for recipe in (*_RECIPES, _SMALLEST_RECIPE):
            yield "--format --calibrate", recipe.lower(), partial(self.calibrated, recipe)
            yield "--format --imatrix", recipe.lower(), partial(self.with_importance, recipe)
        yield "llama.cpp", _RECIPES[0], partial(self.llama_cpp_plain, _RECIPES[0])
        yield "--format", _RECIPES[0].lower(), partial(self.plain, _RECIPES[0])
        for bits in _MLX_BITS:
            yield "mlx-lm convert", f"{bits} bits", partial(self.mlx, bits)


def _llama_cpp_perplexity(path: Path, windows: torch.Tensor) -> float:
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
    peer = llama_cpp.Llama(str(path), n_ctx=_TOKENS, logits_all=True, verbose=False, **threads)
    losses = []
    for ids in windows:
        peer.reset()
        peer.eval(ids.tolist())
        losses.append(F.cross_entropy(torch.tensor(peer.scores[: len(ids) - 1]), ids[1:]))
    return torch.stack(losses).mean().exp().item()


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("report", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's files")
    parser.add_argument("--calibrate", type=Path, required=True)
    parser.add_argument("--calibration-windows", type=int, default=DEFAULT_CALIBRATION_WINDOWS)
    parser.add_argument("--texts", type=Path, nargs="+", required=True)
    parser.add_argument("--windows", type=int, default=16, help="of each text")
    parser.add_argument("--only", default="*", help="a glob over 'QUANTIZER: SETTING'")
    return parser.parse_args()


def main() -> None:
    arguments = _parse()
    setup = {
        "model": arguments.model,
        "calibration_tokens": arguments.calibration_windows * _TOKENS,
        "tokens": {path.stem: arguments.windows * _TOKENS for path in arguments.texts},
    }
    report: dict[str, Any] = setup | {"results": []}
    if arguments.report.exists():
        report = json.loads(arguments.report.read_bytes())
        if any(report[key] != value for key, value in setup.items()):
            raise SystemExit(f"{arguments.report} is of another model or of other texts")
    exact = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer, count = AutoTokenizer.from_pretrained(arguments.model), arguments.windows
    texts = {path.stem: read_text(path, count * _TOKENS) for path in arguments.texts}
    windows = {name: token_windows(exact, tokenizer, texts[name], count, _TOKENS) for name in texts}
    if short := [name for name, each in windows.items() if len(each) < count]:
        raise SystemExit(f"{short[0]} has fewer than {count} windows")
    reference = cache(lambda name: Reference(exact, windows[name], progress=True))

    done = {(row["quantizer"], row["setting"]) for row in report["results"]}
    for quantizer, setting, make in Files(arguments).contenders():
        if (quantizer, setting) in done or not fnmatch(f"{quantizer}: {setting}", arguments.only):
            continue
        path = make()
        model, _ = mq.load(path, device="cpu")
        size = sum(file.stat().st_size for file in [*path.glob("*.safetensors")] or [path])
        scores = {name: asdict(reference(name).score(model, path.name)) for name in windows}
        row = {"quantizer": quantizer, "setting": setting, "bytes": size, "scores": scores}
        if "--size" in quantizer:
            first = next(iter(windows))
            theirs = _llama_cpp_perplexity(path, windows[first])
            row["llama_cpp_perplexity_ratio"] = theirs / scores[first]["perplexity"]
        report["results"].append(row)
        print(row, flush=True)
        with replacing_file(arguments.report) as partial_report:
            partial_report.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
