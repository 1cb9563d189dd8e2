"""Where each of a checkpoint's tensors goes in the model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import compat
from ..checkpoints import ModelKeys

# One projection of one expert, or of them all.
_PROJECTION = re.compile(
    r"(.+?)\.(?:(\d+)\.)?(gate_proj|up_proj|down_proj|gate_up_proj|w[123]|fc[12])\.(weight|bias)"
)
# The parameters that may take each, and the half that it fills.
_UP = (("gate_up_proj", 1), ("up_proj", None))
_GATE, _DOWN = (("gate_up_proj", 0),), (("down_proj", None),)
_TAKERS: dict[str, tuple[tuple[str, int | None], ...]] = {
    **{"gate_proj": _GATE, "w1": _GATE, "gate_up_proj": (("gate_up_proj", None),)},
    **{"up_proj": _UP, "w3": _UP, "fc1": _UP},
    **{"down_proj": _DOWN, "w2": _DOWN, "fc2": _DOWN},
}
_TEXT = re.compile(r"^(model\.)?language_model\.(model\.)?")
_HEAD = re.compile(r"^language_model\.(?=lm_head\.)")


@dataclass(frozen=True)
class Place:
    """A parameter or a buffer, or a part of one."""

    key: str
    expert: int | None = None
    # 0 for the gate's rows, and 1 for the up projection's.
    half: int | None = None
    is_interleaved: bool = False

    def within(self, whole: Tensor) -> Tensor:
        """`whole` has K last."""
        part = whole if self.expert is None else whole[self.expert]
        if self.half is None:
            return part
        rows = -1 if self.key.endswith("bias") else -2
        if self.is_interleaved:
            return part[..., self.half :: 2] if rows == -1 else part[..., self.half :: 2, :]
        return part.chunk(2, rows)[self.half]


class Places:
    def __init__(self, model: Any) -> None:
        self._model, self._keys = model, ModelKeys(model)
        decoder = model.get_decoder()
        self._text = next((f"{n}." for n, m in model.named_modules() if m is decoder and n), "")
        self._converters = list(filter(compat.changes_tensors, compat.weight_conversions(model)))

    def _spellings(self, name: str) -> Iterator[str]:
        """An image-text model's parts go by other names in MLX, and in the model of its text."""
        yield name
        yield _HEAD.sub("", name)
        yield _TEXT.sub(self._text, name)
        yield re.sub(r"^vision_tower\.", "model.visual.", name)
        yield re.sub(r"^vision_tower\.vision_model\.", "vision_tower.", name)

    def _known(self, name: str) -> str | None:
        return next(filter(None, map(self._keys.find, self._spellings(name))), None)

    def _of_projection(self, name: str) -> Place | None:
        if not (found := _PROJECTION.fullmatch(name)):
            return None
        module, number, projection, kind = found.groups()
        for taker, half in _TAKERS[projection]:
            if key := self._known(f"{module}.{taker}{'_bias' if kind == 'bias' else ''}"):
                experts = self._model.get_submodule(key.rpartition(".")[0])
                if number and int(number) >= len(self._model.get_parameter(key)):
                    return None
                is_interleaved = not getattr(experts, "is_concatenated", True)
                return Place(key, int(number) if number else None, half, is_interleaved)
        # The halves of a dense layer.
        half = _TAKERS[projection][0][1]
        key = None if number or half is None else self._known(f"{module}.{kind}")
        return Place(key, half=half) if key else None

    def find(self, name: str) -> Place | None:
        """`name` is as in a float checkpoint."""
        if (key := self._known(name)) is None:
            return self._of_projection(name)
        if any(rule.rename_source_key(key)[1] for rule in self._converters):
            raise ValueError(
                f"transformers rearranges {name} as it loads, which torch-metalq cannot do in a "
                "quantised checkpoint; give the float model"
            )
        return Place(key)
