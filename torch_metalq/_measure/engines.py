"""What can generate in the model benchmark: transformers, llama.cpp and mlx-lm."""

import os
from abc import ABC, abstractmethod
from contextlib import ExitStack
from functools import cache, cached_property, partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch._inductor import metrics
from torch.profiler import ProfilerActivity

from .._base.text import dtype_name
from .._device import Device, device_for
from .._device.device import Run, quiet_profile
from .._fuse import fuse
from .._hf.generation import cache_argument, explain, lean_generate
from .._hf.generation.caches import compiling_arguments
from .._hf.generation.recordings import idle_bytes
from .._hf.gguf import save_gguf
from .._quantize.survey import parameter_bytes
from .._stream import find_store, streaming_report
from .subject import Subject, bytes_per_token, sharing_weights
from .tables import Row

_COUNTED_STEPS = 2
_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.05}
# Besides views, these compute nothing.
_BOOKKEEPING = ("aten::empty", "aten::new_empty", "aten::resize_", "aten::_unsafe_view")
# MLX's default. Each group has a 16-bit scale and offset.
_MLX_GROUP = 64
_MLX_BITS = (2, 3, 4, 5, 6, 8)


class Engine(ABC):
    weights: str
    bytes_per_token: int

    @abstractmethod
    def generate(self, prompt: list[int], count: int, on_token: Run = lambda: None) -> None:
        """From an empty cache. `on_token` is called as each reaches the host."""

    def footprint(self, prompt: list[int], count: int) -> Row:
        """What it shows of its launches and memory. This may slow it, so it follows all timing."""
        return {}


class Engines:
    """Over one set of weights, loaded when the first engine needs it and shared by the others."""

    def __init__(self, subject: Subject, format: str | None, tokens: int) -> None:
        self._subject, self._format, self._tokens = subject, format, tokens

    @cached_property
    def _packed(self) -> tuple[Any, Any, str]:
        return self._subject.packed(self._format)

    @cached_property
    def _float(self) -> Any:
        return self._subject.in_float()

    def make(self, contender: str) -> Engine:
        tokens = self._tokens
        if contender.startswith("float"):
            label = dtype_name(self._subject.dtype)
            return TorchEngine(sharing_weights(self._float), label, contender, tokens)
        model, tokenizer, label = self._packed
        if contender == "llama.cpp":
            return LlamaCppEngine(model, tokenizer, label, tokens)
        if contender == "mlx":
            return MlxEngine(model, self._subject.outline())
        model = sharing_weights(model)
        if contender in ("fused", "compiled"):
            fuse(model)
        return TorchEngine(model, label, contender, tokens)


@cache
def _is_view(name: str) -> bool:
    results = [r for schema in torch._C._jit_get_schemas_for_operator(name) for r in schema.returns]
    return any(r.alias_info is not None and not r.alias_info.is_write for r in results)


def _operators_in(event: Any) -> int:
    """An operator counts once, whatever it calls."""
    inner = sum(map(_operators_in, event.cpu_children))
    if not event.name.startswith(("aten::", "metalq::")):
        return inner
    is_free = event.name.startswith(_BOOKKEEPING) or _is_view(event.name)
    return min(inner, 1) if is_free else 1


def count_launches(run: Run, device: Device) -> int:
    """Kernels and copies where the profiler sees them, and otherwise operators."""
    with quiet_profile(device.launch_activity) as profiled:
        run()
        device.synchronize()
    if device.launch_activity == ProfilerActivity.CPU:
        return sum(_operators_in(event) for event in profiled.events() if event.cpu_parent is None)
    return sum(event.device_type.name == device.launch_activity.name for event in profiled.events())


class _Streamer:
    def __init__(self, on_token: Run) -> None:
        self._on_token = on_token

    def put(self, ids: torch.Tensor) -> None:
        # The prompt comes first, as a matrix.
        if ids.dim() == 1:
            self._on_token()

    def end(self) -> None:
        pass


class TorchEngine(Engine):
    """A transformers model, packed or not, generating in the way that `contender` names."""

    def __init__(self, model: Any, weights: str, contender: str, tokens: int) -> None:
        self.weights, self.bytes_per_token = weights, bytes_per_token(model)
        self._model, self._store = model, find_store(model)
        # With an end token that is looked for as usual and never comes.
        unreachable = model.config.get_text_config().vocab_size
        model.generation_config = type(model.generation_config)(
            eos_token_id=unreachable, pad_token_id=0
        )
        self._is_plain, self._cache = contender in ("plain", "sampled"), None
        self._settings: dict[str, Any] = dict(_SAMPLING) if contender == "sampled" else {}
        if not self._is_plain:
            self._settings["custom_generate"] = lean_generate
        if contender.endswith("compiled"):
            self._cache, compile_config = compiling_arguments(model, tokens)
            self._settings |= {cache_argument(): self._cache, "compile_config": compile_config}
        self._compiled_kernels = 0

    def generate(self, prompt: list[int], count: int, on_token: Run = lambda: None) -> None:
        kernels_before = metrics.generated_kernel_count
        with ExitStack() as stack:
            if self._cache is not None:
                self._cache.reset()
            elif not self._is_plain:
                stack.enter_context(torch.inference_mode())
                stack.enter_context(patch.dict(os.environ, TORCH_METALQ_RECORD="0"))
            ids = torch.tensor([prompt], device=self._model.device)
            self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=count,
                streamer=_Streamer(on_token),
                **self._settings,
            )
        self._compiled_kernels = (
            metrics.generated_kernel_count - kernels_before or self._compiled_kernels
        )

    def _held_bytes(self) -> int:
        layers = [] if self._cache is None else self._cache.layers
        held = [value for layer in layers for value in vars(layer).values()]
        cached = sum(value.nbytes for value in held if isinstance(value, torch.Tensor))
        streamed = self._store.arena_bytes if self._store else 0
        return parameter_bytes(self._model) + cached + streamed + idle_bytes(self._model)

    def footprint(self, prompt: list[int], count: int) -> Row:
        device = device_for(self._model.device)
        if self._store:
            streaming_report(self._model, reset=True)
        peak = self._held_bytes() + device.peak_growth(partial(self.generate, prompt, count))
        found: Row = {"peak_bytes": peak}
        if self._store:
            report = streaming_report(self._model)
            found.update(hit_rate=report.hit_rate, bytes_read=report.bytes_read)
        if (step := explain(self._model)).recorded:
            return found | {"launches_per_token": step.launches}
        # The difference leaves the prefill out.
        few, more = (
            count_launches(partial(self.generate, prompt[:2], 1 + steps), device)
            for steps in (0, _COUNTED_STEPS)
        )
        # A profiler that may not watch the GPU sees nothing.
        if more:
            # The compiler's kernels are not operators.
            unseen = self._compiled_kernels if device.launch_activity == ProfilerActivity.CPU else 0
            found["launches_per_token"] = (more - few) / _COUNTED_STEPS + unseen
        return found


class LlamaCppEngine(Engine):
    """Through llama-cpp-python, on a GGUF file of the very weights that ours runs."""

    def __init__(self, model: Any, tokenizer: Any, weights: str, tokens: int) -> None:
        self.weights, self.bytes_per_token = weights, bytes_per_token(model)
        self._library = import_module("llama_cpp")
        with TemporaryDirectory(prefix="torch-metalq-") as folder:
            path = Path(folder) / "model.gguf"
            save_gguf(model, tokenizer, path, mmproj=False)
            self._llama = self._library.Llama(
                str(path),
                n_ctx=tokens,
                n_threads=torch.get_num_threads(),
                n_threads_batch=torch.get_num_threads(),
                n_gpu_layers=-1 if device_for(model.device).is_gpu else 0,
                main_gpu=model.device.index or 0,
                split_mode=self._library.LLAMA_SPLIT_MODE_NONE,
                # As llama.cpp's own programs have it.
                flash_attn=True,
                verbose=False,
            )

    def generate(self, prompt: list[int], count: int, on_token: Run = lambda: None) -> None:
        # The binding's own samplers would add Python that llama.cpp's programs do not have.
        llama, tokens = self._llama, prompt
        llama.reset()
        for _ in range(count):
            llama.eval(tokens)
            logits = self._library.llama_get_logits_ith(llama.ctx, -1)
            tokens = [int(np.ctypeslib.as_array(logits, (llama.n_vocab(),)).argmax())]
            on_token()


def _mlx_settings(config: Any) -> dict[str, Any]:
    """mlx-lm reads the rotary settings where older releases of transformers kept them."""
    settings: dict[str, Any] = config.to_dict()
    rope = settings.get("rope_parameters") or {}
    if "rope_theta" in rope:
        settings["rope_theta"] = rope["rope_theta"]
        settings["rope_scaling"] = None if rope.get("rope_type") == "default" else rope
    return settings


class MlxEngine(Engine):
    """On random weights of the same shape, in MLX's own format of the nearest size."""

    def __init__(self, packed: Any, outline: Any) -> None:
        """`packed` is our model, and `outline` the float one, which needs no values."""
        self._mx = mx = import_module("mlx.core")
        self._generation = import_module("mlx_lm.generate")
        values = sum(parameter.numel() for parameter in outline.parameters())
        ours = 8 * parameter_bytes(packed) / values
        bits = min(_MLX_BITS, key=lambda bits: abs(bits + 32 / _MLX_GROUP - ours))
        self.weights = f"mlx {bits}-bit"

        settings = _mlx_settings(packed.config)
        model_class, arguments = import_module("mlx_lm.utils")._get_classes(settings)
        mx.set_default_device(mx.gpu if device_for(packed.device).is_gpu else mx.cpu)
        before = mx.get_active_memory()
        self._model = model_class(arguments.from_dict(settings))
        self._model.set_dtype(getattr(mx, dtype_name(packed.dtype)))
        import_module("mlx.nn").quantize(
            self._model,
            _MLX_GROUP,
            bits,
            class_predicate=lambda _, module: (
                hasattr(module, "to_quantized") and module.weight.shape[-1] % _MLX_GROUP == 0
            ),
        )
        # One at a time, so that the float weights never exist together.
        for _, array in import_module("mlx.utils").tree_flatten(self._model.parameters()):
            mx.eval(array)
        self._model.eval()
        self._held_bytes: int = mx.get_active_memory() - before
        share = bytes_per_token(outline) / parameter_bytes(outline)
        self.bytes_per_token = round(share * self._held_bytes)

    def generate(self, prompt: list[int], count: int, on_token: Run = lambda: None) -> None:
        steps = self._generation.generate_step(
            self._mx.array(prompt), self._model, max_tokens=count
        )
        with self._generation.wired_limit(self._model):
            for _ in steps:
                on_token()

    def footprint(self, prompt: list[int], count: int) -> Row:
        self._mx.reset_peak_memory()
        before = self._mx.get_active_memory()
        self.generate(prompt, count)
        return {"peak_bytes": self._held_bytes + self._mx.get_peak_memory() - before}
