"""The flags and the loading that the commands which run a model share."""

import argparse
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from .. import backend
from .._base.text import dtype_name, note
from .._device import present_device
from .._fuse import fuse
from .._hf.packing import Packing
from . import options
from .notes import describe_layers, describe_memory, describe_weights

if TYPE_CHECKING:
    from .._hf.adapters import SavedAdapter
    from .._hf.source import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """All but the model, whose place among the positional arguments is the command's to choose."""
    options.add_packing(parser)
    options.add_adapter(parser, "to run the model with")
    options.add_device(parser)
    options.add_dtype(parser)
    options.add_expert_budget(parser)
    parser.add_argument(
        "--no-cache",
        action="store_true",
        help="quantise a float model afresh, and keep no copy for the next launch",
    )
    parser.add_argument(
        "--report", action="store_true", help="print what became of each layer and of the step"
    )
    parser.add_argument("--no-fuse", action="store_true", help="run a prompt's layers part by part")
    parser.add_argument(
        "--kv-bits",
        type=options.kv_bits,
        metavar="K,V",
        help="pack the key-value cache, with 4 or 8 bits for keys and for values; 8,4 is "
        "advised (default: a float cache)",
    )
    parser.add_argument(
        "--draft",
        metavar="lookup|mtp|MODEL",
        help="guess several tokens and check them in one step: from earlier text, with the "
        "model's own multi-token prediction head, or with a smaller model of the same vocabulary",
    )


@dataclass(frozen=True)
class OpenModel:
    model: Any
    tokenizer: Any
    # The arguments of `generate` for --draft.
    drafting: dict[str, Any]
    # Lines for the user, about the backend, the memory and the cache.
    facts: list[str]


class Opening:
    """Making one checks what is quick to check. `open` does the slow work."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._device: torch.device = present_device(arguments.device)
        self._packing = options.read_packing(arguments)
        self._adapter: SavedAdapter | None = None
        self._draft: Source | None = None

    def source(self) -> "Source":
        note(f"Loading {self._arguments.model}")
        from .._hf.adapters import model_and_adapter
        from .._hf.source import Source

        name, self._adapter = model_and_adapter(self._arguments.model, self._arguments.adapter)
        source = Source.named(name)
        if self._arguments.draft is not None:
            # A wrong path should not wait for the model to load.
            self._draft = Source.named(self._arguments.draft)
        return source

    def open(self, source: "Source", is_for_one_text: bool = False) -> OpenModel:
        from .._hf.generation.model import takes_own_loop
        from .._hf.loading import activation_dtype, load_quantized

        arguments, device = self._arguments, self._device
        loaded = load_quantized(
            *(source, self._packing, device, activation_dtype(device, arguments.dtype)),
            expert_budget=arguments.expert_budget,
            cache=not arguments.no_cache,
        )
        model, tokenizer = loaded.model, loaded.tokenizer
        if arguments.report:
            note(describe_layers(loaded))
        if self._adapter:
            # PEFT puts its layers into the model itself.
            self._adapter.attach(model)
            tokenizer = self._adapter.tokenizer(tokenizer)
        # Recorded steps are fused in any case, and one answer would not repay the wait.
        has_eager_prompt = arguments.kv_bits or arguments.expert_budget
        is_needless = is_for_one_text and not has_eager_prompt and takes_own_loop(model)
        if not arguments.no_fuse and (arguments.report or not is_needless):
            fusion = fuse(model)
            if arguments.report:
                note(f"\n{fusion}")
        weights, dtype = describe_weights(loaded, self._packing), dtype_name(model.dtype)
        facts = [
            f"backend: {backend(device)} ({device}, {weights} weights, {dtype} activations)",
            f"memory:  {describe_memory(loaded)}",
        ]
        if self._adapter:
            facts.append(f"adapter: {self._adapter.name}")
        if arguments.kv_bits:
            facts.append("cache:   {}-bit keys, {}-bit values".format(*arguments.kv_bits))
        return OpenModel(model, tokenizer, self._drafting(model), facts)

    def _drafting(self, model: Any) -> dict[str, Any]:
        """A packed draft model stays as it is."""
        from .._hf.generation.drafting import MOST_GUESSES
        from .._hf.loading import load_quantized

        name, source = self._arguments.draft, self._draft
        if source is None:
            return {}
        if name.lower() in ("lookup", "mtp"):
            is_lookup = name.lower() == "lookup"
            return {"prompt_lookup_num_tokens": MOST_GUESSES} if is_lookup else {"use_mtp": True}
        note(f"Loading {name}")
        packing = Packing(None if source.comes_packed else self._packing.format)
        cache = not self._arguments.no_cache
        draft = load_quantized(source, packing, model.device, model.dtype, cache=cache).model
        ours, theirs = (each.config.get_text_config().vocab_size for each in (model, draft))
        if ours != theirs:
            raise ValueError(
                f"{name} has a vocabulary of {theirs} tokens and the model has {ours}; a draft "
                "model needs the same one, so take a smaller model of the same family, or "
                "--draft lookup"
            )
        return {"assistant_model": draft}
