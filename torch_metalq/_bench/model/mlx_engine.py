"""mlx-lm, on random weights of the same shape in MLX's own format of the nearest size."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from ..._quantize.survey import parameter_bytes
from .engine import Footprint
from .subject import bytes_per_token

# Its default. Each group has a 16-bit scale and offset.
_GROUP = 64
_BITS = (2, 3, 4, 5, 6, 8)


def _settings(config: Any) -> dict[str, Any]:
    """mlx-lm reads the rotary settings where older releases of transformers kept them."""
    settings: dict[str, Any] = config.to_dict()
    rope = settings.get("rope_parameters") or {}
    if "rope_theta" in rope:
        settings["rope_theta"] = rope["rope_theta"]
        settings["rope_scaling"] = None if rope.get("rope_type") == "default" else rope
    return settings


class MlxEngine:
    def __init__(self, packed: Any, outline: Any) -> None:
        """`packed` is our model, and `outline` the float one, which needs no values."""
        self._mx = mx = import_module("mlx.core")
        self._generation = import_module("mlx_lm.generate")
        self._device = mx.cpu if packed.device.type == "cpu" else mx.gpu
        values = sum(parameter.numel() for parameter in outline.parameters())
        ours = 8 * parameter_bytes(packed) / values
        bits = min(_BITS, key=lambda bits: abs(bits + 32 / _GROUP - ours))
        self.weights = f"mlx {bits}-bit"

        settings = _settings(packed.config)
        model_class, arguments = import_module("mlx_lm.utils")._get_classes(settings)
        mx.set_default_device(self._device)
        before = mx.get_active_memory()
        self._model = model_class(arguments.from_dict(settings))
        self._model.set_dtype(getattr(mx, str(packed.dtype).removeprefix("torch.")))
        import_module("mlx.nn").quantize(
            self._model,
            _GROUP,
            bits,
            class_predicate=lambda _, module: (
                hasattr(module, "to_quantized") and module.weight.shape[-1] % _GROUP == 0
            ),
        )
        # One at a time, so that the float weights never exist together.
        for _, array in import_module("mlx.utils").tree_flatten(self._model.parameters()):
            mx.eval(array)
        self._model.eval()
        self._held_bytes: int = mx.get_active_memory() - before
        share = bytes_per_token(outline) / parameter_bytes(outline)
        self.bytes_per_token = round(share * self._held_bytes)

    def generate(self, prompt: list[int], count: int, on_token: Callable[[], None]) -> None:
        steps = self._generation.generate_step(
            self._mx.array(prompt), self._model, max_tokens=count
        )
        with self._generation.wired_limit(self._model):
            for _ in steps:
                on_token()

    def footprint(self, prompt: list[int], count: int) -> Footprint:
        self._mx.reset_peak_memory()
        before = self._mx.get_active_memory()
        self.generate(prompt, count, lambda: None)
        return Footprint(peak_bytes=self._held_bytes + self._mx.get_peak_memory() - before)
