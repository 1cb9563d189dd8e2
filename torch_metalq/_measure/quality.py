"""What packing costs in quality: packed models scored against the float one they came from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._base.text import dtype_name, escaped
from .._hf.adapters import SavedAdapter
from .._hf.cache import QuantKVCache
from .._hf.generation import cache_argument
from .._hf.generation.finite import unfit_logits
from .._hf.loading import as_float
from .._hf.source import Source
from .._quantize import quantize_model
from .._quantize.plan import packing_notes
from .._quantize.survey import count_weights, parameter_bytes
from .subject import sharing_weights
from .tables import Row, quality_label

# 32 MB of float32, whatever the vocabulary.
_MOST_LOGITS = 1 << 23
# As in use, a packed cache takes its statistics from a prompt, and never from the text to come.
_PROMPT_TOKENS = 32

# The widths of a packed cache's keys and values, or None for float attention.
KvBits = tuple[int, int] | None


@dataclass(frozen=True)
class Score:
    perplexity: float
    # In nats, from the float model's distribution, over every position.
    mean_kl: float
    top1_agreement: float


def _through_head(model: Any, ids: Tensor, hook: Any, cache: Any = None) -> Tensor:
    caching = {"use_cache": False} if cache is None else {cache_argument(): cache}
    with model.get_output_embeddings().register_forward_pre_hook(hook), torch.no_grad():
        logits: Tensor = model(ids[None].to(model.device), **caching).logits
    return logits[0]


def _head_inputs(model: Any, ids: Tensor, cache: Any = None) -> Tensor:
    """`[tokens, hidden]`, on the CPU: a small fraction of the logits' size."""
    seen: list[Tensor] = []

    def record(_: Any, args: tuple[Tensor, ...]) -> Tensor:
        seen.append(args[0][0].cpu())
        return args[0][:, -1:]

    if model.get_output_embeddings() is not None:
        _through_head(model, ids, record, cache)
    if len(seen) != 1 or len(seen[0]) != len(ids):
        raise ValueError(f"{type(model).__name__} does not make its logits with one output layer")
    return seen[0]


def _cached_head_inputs(model: Any, ids: Tensor, kv_bits: KvBits) -> Tensor:
    if kv_bits is None:
        return _head_inputs(model, ids)
    cache = QuantKVCache(model, *kv_bits, exact_prompt=False)
    parts = ids[:_PROMPT_TOKENS], ids[_PROMPT_TOKENS:]
    return torch.cat([_head_inputs(model, part, cache) for part in parts if len(part)])


def _log_probabilities(model: Any, head_inputs: Tensor, any_id: Tensor) -> Tensor:
    # Models scale or cap their logits, each in its own way. So the model itself runs, on a single
    # token, and its head gets these inputs instead.
    logits = _through_head(model, any_id, lambda *_: head_inputs[None].to(model.device))
    return logits.float().log_softmax(-1)


class Reference:
    """A float model's predictions for some windows of tokens. It must stay as it is."""

    def __init__(self, model: Any, windows: Tensor, progress: bool = False) -> None:
        self._model, self._windows, self._progress = model, windows, progress
        self._head_inputs = [_head_inputs(model, ids) for ids in self._bar("Running in float")]
        if not all(inputs.isfinite().all() for inputs in self._head_inputs):
            raise ValueError(unfit_logits(model.dtype))
        self._chunk = max(1, _MOST_LOGITS // model.get_output_embeddings().weight.shape[0])

    def _bar(self, title: str) -> Iterator[Tensor]:
        return iter(
            tqdm(self._windows, escaped(title), unit=" windows", disable=not self._progress)
        )

    def score(self, model: Any, name: str, kv_bits: KvBits = None) -> Score:
        # On the host, because MPS has no float64.
        loss = divergence = agreements = 0.0
        is_itself = model is self._model and kv_bits is None
        for ids, exact_inputs in zip(self._bar(f"Scoring {name}"), self._head_inputs, strict=True):
            inputs = exact_inputs if is_itself else _cached_head_inputs(model, ids, kv_bits)
            for start in range(0, len(ids), self._chunk):
                part = slice(start, start + self._chunk)
                exact = _log_probabilities(self._model, exact_inputs[part], ids[:1])
                found = exact if is_itself else _log_probabilities(model, inputs[part], ids[:1])
                # One NaN or +inf among a position's logits makes all of these NaN.
                if found[:, 0].isnan().any():
                    raise ValueError(unfit_logits(model.dtype, f"the model ({name})"))
                targets = ids[1:][part, None].to(found.device)
                loss -= found[: len(targets)].gather(1, targets).sum().item()
                agreements += (found.argmax(-1) == exact.argmax(-1)).sum().item()
                # A token that the model rules out has -inf in both.
                terms = (exact - found).mul_(exact.exp()).masked_fill_(exact.isneginf(), 0)
                divergence += terms.sum().item()
        positions = self._windows.numel()
        perplexity = torch.tensor(
            loss / (positions - len(self._windows)), dtype=torch.float64
        ).exp()
        return Score(perplexity.item(), divergence / positions, agreements / positions)


def _rows(
    name: str, model: Any, reference: Reference, caches: Sequence[KvBits], notes: Sequence[str] = ()
) -> Iterator[Row]:
    """With float attention, and then through each packed cache."""
    size = parameter_bytes(model)
    weights = {"format": name, "bytes": size, "bits_per_weight": 8 * size / count_weights(model)}
    for kv_bits in dict.fromkeys([None, *caches]):
        score = asdict(reference.score(model, quality_label(name, kv_bits), kv_bits))
        yield {**weights, **score, "notes": () if kv_bits else notes, "kv_bits": kv_bits}


def _with_adapter(model: Any, adapter: SavedAdapter | None) -> Any:
    """`model` itself is left without it."""
    return adapter.attach(sharing_weights(model)).get_base_model() if adapter else model


def score_formats(
    model: Any,
    windows: Tensor,
    formats: Sequence[str],
    importance: Mapping[str, Tensor] | None,
    caches: Sequence[KvBits],
    adapter: SavedAdapter | None = None,
    calibration: Tensor | None = None,
) -> Row:
    """The "float" and "results" of a report, for a float model packed in each format."""
    unpacked = _with_adapter(model, adapter)
    reference = Reference(unpacked, windows, progress=True)
    exact, *results = _rows(dtype_name(model.dtype), unpacked, reference, caches)
    for format in formats:
        packed = sharing_weights(model)
        report = quantize_model(
            packed, format, importance=importance, calibration=calibration, progress=True
        )
        packed = _with_adapter(packed, adapter)
        results += _rows(format, packed, reference, caches, packing_notes(report))
    return {"float": exact, "results": results}


def score_stored(
    name: str,
    packed: Any,
    tokenizer: Any,
    windows: Tensor,
    float_name: str | None,
    caches: Sequence[KvBits],
    adapter: SavedAdapter | None = None,
) -> Row:
    """The same for a model that came packed. Without its float model there is only perplexity."""
    label, packed = Path(name).name, _with_adapter(packed, adapter)
    if float_name is None:
        alone = _rows(label, packed, Reference(packed, windows, progress=True), caches)
        unknown = {"mean_kl": None, "top1_agreement": None}
        return {"float": None, "results": [row | unknown for row in alone]}
    model, own_tokenizer = Source.named(float_name).load(packed.device, packed.dtype)
    model = _with_adapter(as_float(model, float_name), adapter)
    own_tokenizer = adapter.tokenizer(own_tokenizer) if adapter else own_tokenizer
    shapes = {each.get_output_embeddings().weight.shape for each in (model, packed)}
    tokens = windows.unique().tolist()
    if len(shapes) > 1 or len({t.decode(tokens) for t in (tokenizer, own_tokenizer)}) > 1:
        raise ValueError(f"{name} was not made from {float_name}")
    reference = Reference(model, windows, progress=True)
    exact, *results = _rows(dtype_name(model.dtype), model, reference, caches)
    return {"float": exact, "results": [*results, *_rows(label, packed, reference, caches)]}
