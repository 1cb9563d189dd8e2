"""Collects importance by running a float model over windows of a text.

A matrix's importance is the mean square of the activations that meet each of its columns.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._nn.float_experts import FloatExperts, takes_every_token
from .survey import Use, find_matrices

DEFAULT_CALIBRATION_WINDOWS = 32
DEFAULT_WINDOW_TOKENS = 512
# What an expert is assumed to be like counts as much as this many of its own tokens.
_PRIOR_TOKENS = 8


class ShortTextError(ValueError):
    """So that a caller who knows the text's file can name it."""


@contextmanager
def naming_text(origin: object) -> Iterator[None]:
    try:
        yield
    except ShortTextError as error:
        raise ValueError(f"{origin}: {error}") from error


def _window_size(model: nn.Module, size: int | None) -> int:
    config = getattr(model, "config", None)
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()  # type: ignore[union-attr]
    context = getattr(config, "max_position_embeddings", None) or 0
    if size is None:
        return min(DEFAULT_WINDOW_TOKENS, context) if context > 0 else DEFAULT_WINDOW_TOKENS
    if size < 2:
        raise ValueError(f"a window needs at least 2 tokens, got {size}")
    if 0 < context < size:
        raise ValueError(f"a window of {size} tokens exceeds this model's context of {context}")
    return size


def _first_tokens(tokenizer: Any, text: str, count: int) -> list[int]:
    """Tokenising takes far more memory than the text, so only as much is done as is needed."""
    characters = 8 * count
    while True:
        ids: list[int] = tokenizer.encode(
            text[:characters], add_special_tokens=False, verbose=False
        )
        # The last tokens may differ from the whole text's, where the cut splits a word.
        if characters >= len(text) or len(ids) >= count + 32:
            return ids[:count]
        characters *= 2


def token_windows(
    model: nn.Module, tokenizer: Any, text: str, most: int, size: int | None
) -> torch.Tensor:
    """The start of the text as `[windows, size]`, on the CPU. Fewer than `most` if it runs out."""
    if not isinstance(text, str):
        raise TypeError(f"the text must be one str, got {type(text).__name__}")
    if most < 1:
        raise ValueError(f"at least one window is needed, got {most}")
    size = _window_size(model, size)
    # A model that was trained with a first token goes astray in a window without it.
    opening = [id for id in tokenizer.encode("a")[:1] if id == tokenizer.bos_token_id]
    step = size - len(opening)
    ids = _first_tokens(tokenizer, text, most * step)
    if len(ids) < step:
        raise ShortTextError(
            f"the text is too short: it has {len(ids)} tokens, and one window takes {step}"
        )
    return torch.tensor([opening + ids[i : i + step] for i in range(0, len(ids) - step + 1, step)])


def calibration_windows(
    model: nn.Module, calibration: Any, tokenizer: Any, most: int = DEFAULT_CALIBRATION_WINDOWS
) -> Tensor:
    """From what `quantize_model` takes: a text, or token ids that are cut into windows already."""
    if isinstance(calibration, str):
        if tokenizer is None:
            raise ValueError("a calibration text needs the model's tokenizer, as `tokenizer`")
        return token_windows(model, tokenizer, calibration, most, None)
    if not isinstance(calibration, Tensor) or calibration.dtype not in (torch.int64, torch.int32):
        kind = calibration.dtype if isinstance(calibration, Tensor) else type(calibration).__name__
        raise TypeError(f"calibration must be a text, or a tensor of token ids, got {kind}")
    if calibration.dim() != 2 or not len(calibration):
        shape = list(calibration.shape)
        raise ValueError(f"calibration's token ids must have shape [windows, tokens], got {shape}")
    _window_size(model, calibration.shape[1])
    ids = calibration.cpu().long()
    table = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None  # type: ignore[operator]
    unknown = ids[(ids < 0) | (ids >= getattr(table, "num_embeddings", torch.inf))]
    if len(unknown):
        raise ValueError(f"calibration holds the id {int(unknown[0])}, which this model lacks")
    return ids


def expert_means(sums: Tensor, counts: Tensor, shares_input: bool) -> Tensor:
    """From sums of squares `[E, K]` over `counts` `[E]` tokens, however few an expert had.

    Experts that share an input lean on the layer's mean for each column. A down projection's
    columns mean something else in each expert, so those lean on one value for all columns.
    """
    prior = sums.sum(0) / counts.sum()
    if not shares_input:
        prior = prior.mean()
    return (sums + _PRIOR_TOKENS * prior) / (counts[:, None] + _PRIOR_TOKENS)


@dataclass
class _Tally:
    """Sums of squared activations, with a row for each expert or a single row."""

    sums: Tensor
    counts: list[int]

    @classmethod
    def for_matrix(cls, rows: Tensor) -> "_Tally":
        count = len(rows) if rows.dim() == 3 else 1
        return cls(rows.new_zeros(count, rows.shape[-1], dtype=torch.float32), [0] * count)

    def add(self, x: Tensor, expert: int = 0) -> None:
        x = x.reshape(-1, x.shape[-1])
        self.sums[expert] += x.float().square().sum(0).to(self.sums.device)
        self.counts[expert] += len(x)


def _tokens_by_expert(
    module: nn.Module, count: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[Tensor]:
    inputs = signature(module.forward).bind(*args, **kwargs).args
    x = inputs[0].reshape(-1, inputs[0].shape[-1])
    if takes_every_token(type(module)):
        return (rows[rows.any(dim=-1)] for rows in x.view(count, -1, x.shape[-1]))
    ids = inputs[1].reshape(len(x), -1)
    return (x[(ids == expert).any(dim=-1)] for expert in range(count))


def _watch_experts(experts: FloatExperts, up: _Tally, down: _Tally) -> Callable[..., None]:
    name = experts.names[0]

    # No hook reaches the down projection's input, so it is computed here a second time.
    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        weights = experts.matrix(name)
        for expert, tokens in enumerate(_tokens_by_expert(module, len(weights), args, kwargs)):
            if len(tokens):
                projected = experts.projected(tokens.to(weights.dtype), weights[expert], expert)
                up.add(tokens, expert)
                down.add(experts.activated(projected), expert)

    return hook


def _watch_linear(tally: _Tally, is_head: bool) -> Callable[..., Any]:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tally.add(args[0] if args else next(iter(kwargs.values())))
        # Nothing reads the logits, which for a large vocabulary would dwarf all else.
        return ((args[0][..., -1:, :], *args[1:]), kwargs) if is_head and args else None

    return hook


def output_layer(model: Any) -> nn.Module | None:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        yield


def _watch(model: nn.Module, stack: ExitStack) -> dict[Use, _Tally]:
    """Hooks every Linear and experts module until `stack` closes."""
    head = output_layer(model)
    tallies: dict[Use, _Tally] = {}
    by_module: dict[nn.Module, dict[str, _Tally]] = {}
    hooks: dict[nn.Module, Callable[..., Any]] = {}
    for matrix in find_matrices(model):
        for use in matrix.uses:
            if use.format is not None:
                raise ValueError(f"{use.name} is already packed; calibrate the float model")
            module, experts = use.module, matrix.experts
            own = by_module.setdefault(module, {})
            if use.parameter_name in own or not (use.is_linear or experts):
                continue
            tallies[use] = own[use.parameter_name] = _Tally.for_matrix(matrix.rows)
            if use.is_linear:
                hooks[module] = _watch_linear(tallies[use], module is head)
            elif experts and len(own) == 2:
                hooks[module] = _watch_experts(experts, *(own[name] for name in experts.names))
    for module, hook in hooks.items():
        stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
    return tallies


def run_window(model: nn.Module, ids: Tensor) -> Any:
    config = getattr(model, "config", None)
    if config is None:
        return model(ids)
    if getattr(config, "is_encoder_decoder", False):
        return model(ids, decoder_input_ids=ids, use_cache=False)
    return model(ids, use_cache=False)


def check_finite(sums: Tensor, name: str) -> None:
    if not sums.isfinite().all():
        raise ValueError(
            f"the activations that reach {name} are not finite; "
            "if the model is in float16, calibrate it in bfloat16 or float32"
        )


def _mean(use: Use, tally: _Tally) -> Tensor:
    sums, counts = tally.sums.cpu(), torch.tensor(tally.counts, dtype=torch.float32)
    check_finite(sums, use.name)
    if use.parameter_name == "weight":
        return sums[0] / counts[0]
    return expert_means(sums, counts, shares_input=use.parameter_name != "down_proj")


def calibrate(
    model: nn.Module,
    tokenizer: Any,
    text: str,
    *,
    windows: int = DEFAULT_CALIBRATION_WINDOWS,
    window_tokens: int | None = None,
    progress: bool = False,
) -> dict[str, Tensor]:
    """Run a float model over the start of `text`, and return `quantize_model`'s `importance`.

    That is each column's mean squared activation, by parameter name: `[K]`, or `[E, K]` for
    experts. At most `windows` windows are read, each of `window_tokens` tokens: by default 512, or
    the model's context if that is shorter. The model is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    batches = token_windows(model, tokenizer, text, windows, window_tokens)
    return importance_on(model, batches, progress)


def importance_on(model: nn.Module, windows: Tensor, progress: bool) -> dict[str, Tensor]:
    with ExitStack() as stack, evaluating(model), torch.no_grad():
        tallies = _watch(model, stack)
        if not tallies:
            raise ValueError("this model has no Linear layers or experts to calibrate")
        device = next(model.parameters()).device
        for ids in tqdm(windows, "Calibrating", unit=" windows", disable=not progress):
            run_window(model, ids[None].to(device))
    return {use.key: _mean(use, tally) for use, tally in tallies.items() if any(tally.counts)}
