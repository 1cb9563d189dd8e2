"""The attention and mask functions that a detour leads to."""

from functools import partial
from typing import Any, NoReturn

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ..._backends import Scoring
from .. import compat
from ..compat import ALL_MASK_ATTENTION_FUNCTIONS
from .detour import Detour, detour_name, end_detour
from .layer import PackedLayer
from .masks import OWN_OFFSET, NewTokens, new_tokens, refuse_mask

_ATTENTIONS = compat.attention_functions()

_UNSERVED = {
    "output_attentions": "output_attentions, because no weights are ever held",
    "dropout": "attention dropout; call model.eval()",
    "cu_seq_lens_q": "packed sequences",
    "head_mask": "a head mask",
    "indices": "sparse attention",
    **dict.fromkeys(("position_bias", "alibi"), "a bias on the attention scores"),
}


class Pending:
    """In place of the cached keys or values: new ones, which attention has yet to append."""

    def __init__(self, vectors: Tensor, layer: PackedLayer, detour: Detour) -> None:
        self.vectors, self.layer, self.detour = vectors, layer, detour

    def _refuse(self, *_: Any) -> NoReturn:
        end_detour(self.detour.config)
        raise ValueError(
            "a QuantKVCache holds no float keys or values to compute on: either this model "
            "does that outside its attention function, or the cache was made for another model"
        )

    __getitem__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            if isinstance(argument, cls):
                argument._refuse()
        return NotImplemented


def _check(module: Any, layer: PackedLayer, mask: Any, settings: dict[str, Any]) -> None:
    for name, feature in _UNSERVED.items():
        value = settings.get(name)
        if isinstance(value, Tensor) or value:
            raise ValueError(f"QuantKVCache does not support {feature}")
    if "output_attentions" not in settings and module.config.output_attentions:
        raise ValueError(f"QuantKVCache does not support {_UNSERVED['output_attentions']}")
    if settings.get("is_causal") is False or not getattr(module, "is_causal", True):
        refuse_mask("bidirectional attention")
    if not isinstance(mask, NewTokens):
        refuse_mask("a custom or 4D attention mask")
    if layer.window not in mask.windows:
        refuse_mask("a mask whose sliding window is not the one in the model's config")


def _attend(
    usual: str, module: Any, query: Tensor, key: Any, value: Any, *args: Any, **settings: Any
) -> Any:
    if not isinstance(key, Pending):
        # Another thread's detour, or one that an interrupt cut short.
        end_detour(module.config)
        attend = _ATTENTIONS.get_interface(usual, compat.eager_attention(module))
        return attend(module, query, key, value, *args, **settings)
    end_detour(key.detour.config)
    mask: Any = args[0] if args else settings.get("attention_mask")
    _check(module, key.layer, mask, settings)
    scale, sinks = settings.get("scaling"), settings.get("s_aux")
    scoring = Scoring(
        query.shape[-1] ** -0.5 if scale is None else float(scale),
        key.layer.window,
        float(settings.get("softcap") or 0),
    )
    keys, values, dtype = key.vectors, value.vectors, value.vectors.dtype
    # Under autocast, rotary embeddings leave queries and keys wider than the values.
    if query.dtype != dtype or keys.dtype != dtype:
        query, keys = query.to(dtype), keys.to(dtype)
    keep = None if mask.keep is None else mask.keep.to(query.device)
    sinks = None if sinks is None else sinks.to(dtype)
    return key.layer.attend(query, keys, values, keep, sinks, scoring), None


def _mask(usual: str, **settings: Any) -> Any:
    end_detour(settings["config"])
    if settings.get("kv_offset") == OWN_OFFSET:
        return new_tokens(settings)
    if usual not in ALL_MASK_ATTENTION_FUNCTIONS:
        return None
    return ALL_MASK_ATTENTION_FUNCTIONS[usual](**settings)


def register_detour(usual: str) -> None:
    """For models whose attention implementation is `usual`."""
    name = detour_name(usual)
    if name not in _ATTENTIONS:
        AttentionMaskInterface.register(name, partial(_mask, usual))
        AttentionInterface.register(name, partial(_attend, usual))
