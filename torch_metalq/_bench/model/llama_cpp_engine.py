"""llama.cpp through llama-cpp-python, on a GGUF file of the very weights that ours runs."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from ..._hf.gguf import save_gguf
from .engine import Footprint
from .subject import bytes_per_token


class LlamaCppEngine:
    def __init__(self, model: Any, tokenizer: Any, weights: str, tokens: int) -> None:
        self.weights, self.bytes_per_token = weights, bytes_per_token(model)
        self._library = import_module("llama_cpp")
        with TemporaryDirectory(prefix="torch-metalq-") as folder:
            path = Path(folder) / "model.gguf"
            save_gguf(model, tokenizer, path)
            self._llama = self._library.Llama(
                str(path),
                n_ctx=tokens,
                n_threads=torch.get_num_threads(),
                n_threads_batch=torch.get_num_threads(),
                n_gpu_layers=0 if model.device.type == "cpu" else -1,
                main_gpu=model.device.index or 0,
                split_mode=self._library.LLAMA_SPLIT_MODE_NONE,
                # As llama.cpp's own programs have it.
                flash_attn=True,
                verbose=False,
            )

    def generate(self, prompt: list[int], count: int, on_token: Callable[[], None]) -> None:
        # The binding's own samplers would add Python that llama.cpp's programs do not have.
        llama, tokens = self._llama, prompt
        llama.reset()
        for _ in range(count):
            llama.eval(tokens)
            logits = self._library.llama_get_logits_ith(llama.ctx, -1)
            tokens = [int(np.ctypeslib.as_array(logits, (llama.n_vocab(),)).argmax())]
            on_token()

    def footprint(self, prompt: list[int], count: int) -> Footprint:
        return Footprint()
