"""Every private name of transformers that the package uses, for releases 5.17 to 5.27.

That is whatever starts with an underscore, the locals and globals of its functions, and whatever
`transformers`, `transformers.generation` and `transformers.quantizers` do not export.
tests/internals/test_compat.py has a test for each, and checks that no other file uses one.

The packages below `_hf` cannot import this, so these few stay where they are, and are tested too:
- `_nn/moe.py`: `_experts_implementation`, `_apply_gate`, `_default_apply_gate` and
  `_apply_post_expert_norm`;
- `_fuse`: `_attn_implementation`, `output_capturing_hook`, and three names in a model's own file:
  `ALL_ATTENTION_FUNCTIONS`, `eager_attention_forward` and `apply_rotary_pos_emb`;
- `_fuse/delta_net.py`: the `RECURRENT_FIELDS` of a cache's layer, and its `record_past`.

The quantizer, and so this file, is imported while `transformers.modeling_utils` is importing
itself. Whatever needs that module, or the quantizers, is therefore imported where it is used.
"""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import cache_utils
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer
from transformers.masking_utils import (
    ALL_MASK_ATTENTION_FUNCTIONS,
    causal_mask_function,
    create_masks_for_generate,
    sdpa_mask,
    sliding_window_causal_mask_function,
)
from transformers.tokenization_utils_base import generate_merges
from transformers.utils import PushToHubMixin, cached_file, is_torchvision_available  # type: ignore[attr-defined]
from transformers.utils.generic import ModelOutput
from transformers.utils.quantization_config import QuantizationConfigMixin

__all__ = [
    "ALL_MASK_ATTENTION_FUNCTIONS",
    "CacheLayerMixin",
    "LinearAttentionLayer",
    "ModelOutput",
    "PushToHubMixin",
    "QuantizationConfigMixin",
    "cached_file",
    "causal_mask_function",
    "create_masks_for_generate",
    "generate_merges",
    "is_torchvision_available",
    "sdpa_mask",
    "sliding_window_causal_mask_function",
]

# Loading and saving


def carry_loading_attributes(config_class: type) -> None:
    """The only way to pass a setting on to a checkpoint that is already quantised."""
    from transformers.quantizers import auto

    auto.LOADING_ATTRIBUTES_CONFIG_TYPES += (config_class,)  # type: ignore[assignment]


def loading_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """What each parameter loads as, by key. Some stay wider, such as T5's that overflow float16."""
    wider = {glob.replace("*", ".*"): kind for glob, kind in model._get_dtype_plan(dtype).items()}
    return {
        key: next((kind for pattern, kind in wider.items() if re.search(pattern, key)), p.dtype)
        for key, p in model.named_parameters(remove_duplicate=False)
    }


def weight_conversions(model: Any) -> list[Any]:
    """The rules that rename, merge or transpose a checkpoint's tensors for this model."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model)


def changes_tensors(rule: Any) -> bool:
    """Whether one of those rules does more than rename."""
    return hasattr(rule, "operations")


def converted_readers(
    model: Any, stored: Mapping[str, Callable[[], Tensor]]
) -> dict[str, Callable[[], Tensor]]:
    """From readers of a checkpoint's tensors to readers of the model's, by their keys."""
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    rules, own, prefix = weight_conversions(model), model.state_dict(), model.base_model_prefix
    converters = [rule for rule in rules if changes_tensors(rule)]
    renamings = [rule for rule in rules if rule not in converters]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    parts: dict[str, list[tuple[str, str]]] = {}

    def convert(first: str, wanted: str) -> Tensor:
        rule = copy.deepcopy(by_pattern[parts[first][0][1]])
        for key, pattern in parts[first]:
            rule.add_tensor(first, key, pattern, stored[key])
        made = rule.convert(first, model=outline, config=model.config)[wanted]
        return made[0] if isinstance(made, list) else made  # type: ignore[no-any-return]

    # Some rules look up the float shapes.
    outline = copy.deepcopy(model)
    readers = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, own)
        if name not in own and key in own:
            name, pattern = rename_source_key(key, [], [], prefix, own)
        if pattern is None:
            readers[name] = stored[key]
        else:
            parts.setdefault(name, []).append((key, pattern))
            targets = by_pattern[pattern].target_patterns
            for wanted in (name.replace(targets[0], target) for target in targets):
                readers[wanted] = partial(convert, name, wanted)
    return readers


def save_as_held(model: Any) -> None:
    """Or `save_pretrained` would undo those rules."""
    model._weight_conversions = []


def save_as_usual(model: Any) -> None:
    vars(model).pop("_weight_conversions", None)


def expect_keys(model: Any, patterns: Iterable[str]) -> None:
    """`from_pretrained` is not to report the keys that match these as unexpected."""
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*ignored, *patterns}


def is_expected_key(model: Any, key: str) -> bool:
    """Whether a checkpoint may have it, though the model does not."""
    return any(re.search(each, key) for each in model._keys_to_ignore_on_load_unexpected or ())


def leave_unloaded(model: Any, parameters: Mapping[str, Any]) -> None:
    """`from_pretrained` is neither to initialise these, nor to report their keys as unexpected."""
    for parameter in parameters.values():
        parameter._is_hf_initialized = True
    prefix = f"{model.base_model_prefix}."
    expect_keys(model, (re.escape(key.removeprefix(prefix)) for key in parameters))


def initialise(model: Any, module: nn.Module) -> None:
    """Fill one module's tensors as a new model's would be."""
    with torch.no_grad():
        model._init_weights(module)


def register_experts(name: str, implementation: Any) -> None:
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(name, implementation)


def grouped_mm_experts(config: Any) -> nn.Module:
    """The experts of one layer of a `Qwen3MoeConfig`, in the `grouped_mm` implementation."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config._experts_implementation = "grouped_mm"
    return Qwen3MoeExperts(config)


# Processors


def auto_image_processor() -> Any:
    """The one that `transformers` exports may only ask for torchvision, though Pillow would do."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor


def video_processor_settings(name: str) -> dict[str, Any]:
    from transformers.models.auto.video_processing_auto import get_video_processor_config

    settings: dict[str, Any] = get_video_processor_config(name)
    return settings


# Attention


def attention_functions() -> Any:
    """The table in which models look up their attention function."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS


def has_mask_function(name: str) -> bool:
    return name in ALL_MASK_ATTENTION_FUNCTIONS._global_mapping


def _upcast_attention(module: Any, query: Tensor, key: Tensor, *args: Any, **_: Any) -> Any:
    return module._upcast_and_reordered_attn(query, key, *args)


def eager_attention(module: Any) -> Any:
    """That table has no entry for "eager": each model's file has its own function."""
    # GPT-2 takes this way only when it finds that very name in its config.
    if getattr(module, "reorder_and_upcast_attn", False):
        return _upcast_attention
    return sys.modules[module.forward.__module__].eager_attention_forward


def attention_name(config: Any) -> str:
    return config._attn_implementation_internal or "eager"


def set_attention_name(config: Any, name: str) -> None:
    """In this config alone, and not in those that it holds."""
    config._attn_implementation_internal = name


def state_with_attention_name(state: dict[str, Any], name: str) -> dict[str, Any]:
    """`state` is what a config is pickled with."""
    return state | {"_attn_implementation_internal": name}


class _Amended:
    def __init__(self, original: Any, name: str, value: Any) -> None:
        self._original = original
        setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def under_attention_name(module: Any, name: str) -> Any:
    """A view of an attention module, for a function that reads its own name from the config."""
    return _Amended(module, "config", _Amended(module.config, "_attn_implementation", name))


def uses_attention_interface(model: Any) -> bool:
    if model.is_backend_compatible():
        return True
    # That method also says yes of a model with no attention at all.
    files = {sys.modules.get(type(module).__module__) for module in model.modules()}
    looks_up = any(hasattr(file, "ALL_ATTENTION_FUNCTIONS") for file in files)
    return looks_up and bool(model._can_set_attn_implementation())


def is_marked_recurrent(model: Any) -> bool:
    """Newer releases have no such mark. There, only a config's `layer_types` tell."""
    return bool(getattr(model, "_is_stateful", False))


# Generation


def withheld_arguments(names: Iterable[str]) -> dict[str, Any] | None:
    """Those that the running `generate` hands to its own loops alone. None outside `generate`."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "generate" and "generation_mode_kwargs" in frame.f_locals:
            return {name: frame.f_locals.get(name) for name in names}
    return None


def prompt_length(config: Any, arguments: Mapping[str, Any], default: int) -> int:
    """With what is already cached: a caller may pass only the new tokens, and the whole mask.

    Newer releases drop a mask of all ones, and leave its length in the generation config.
    """
    mask = arguments.get("attention_mask")
    return mask.shape[-1] if isinstance(mask, Tensor) else getattr(config, "_mask_length", default)


def padding_token(config: Any) -> Tensor:
    """From a generation config that `generate` has prepared."""
    token: Tensor = config._pad_token_tensor
    return token


def prefill(model: Any, input_ids: Tensor, config: Any, arguments: dict[str, Any]) -> Any:
    return model._prefill(input_ids, config, arguments)


def decoding(model: Any) -> AbstractContextManager[None]:
    """Older releases change how float experts run once the prompt is done."""
    return getattr(model, "_optimize_model_for_decode", nullcontext)()


def next_arguments(model: Any, outputs: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The model's arguments for the step after the one that gave `outputs`."""
    updated: dict[str, Any] = model._update_model_kwargs_for_generation(
        outputs, arguments, is_encoder_decoder=False
    )
    return updated


def has_foreign_preparation(model: Any) -> bool:
    """Whether code from outside transformers makes each step's arguments."""
    methods = (model.prepare_inputs_for_generation, model._update_model_kwargs_for_generation)
    return not all(getattr(m, "__module__", "").startswith("transformers.") for m in methods)


def length_that_drops_the_cache(model: Any) -> int | None:
    """Phi-3's family starts afresh where its rotary embedding changes to the long kind."""
    from transformers import GenerationMixin

    usual = GenerationMixin.prepare_inputs_for_generation
    is_usual = getattr(type(model), "prepare_inputs_for_generation", None) is usual
    return None if is_usual else getattr(model.config, "original_max_position_embeddings", None)


def supports_static_cache(model: Any) -> bool:
    return bool(model._can_compile_fullgraph)


def only_captures_outputs(hook: Any) -> bool:
    """The first `output_hidden_states` or `output_attentions` leaves such hooks on for good."""
    return getattr(hook, "__name__", None) == "output_capturing_hook"


def has_usual_loop(model_class: type) -> bool:
    from transformers import GenerationMixin

    return getattr(model_class, "_sample", None) is GenerationMixin._sample


class Assistance(NamedTuple):
    """What assisted generation was given. Look-up and MTP need neither."""

    model: Any
    tokenizer: Any
    # The same call, in transformers' own loop for drafts, and with no drafts.
    in_usual_loop: Callable[[], Any]
    without_drafts: Callable[[], Any]


def prompt_lookup(most: int, longest_match: int) -> Callable[[Tensor], Tensor]:
    """From `[1, length]` ids to the same, followed by up to `most` guesses."""
    from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

    drafter = PromptLookupCandidateGenerator(None, most, longest_match, max_length=sys.maxsize)
    return lambda ids: drafter.get_candidates(ids)[0]  # type: ignore[arg-type]


class OwnLoop:
    """Comes before a model's class, and takes the methods through which `generate` decodes."""

    def _before_any_loop(self, mode: Any, cache: Any, final_length: int) -> None:
        raise NotImplementedError

    def _own_loop(self, *arguments: Any) -> Any:
        """The result of decoding; or None, to leave a call without drafts to transformers."""
        raise NotImplementedError

    def _prepare_cache_for_generation(
        self,
        generation_config: Any,
        model_kwargs: Any,
        generation_mode: Any,
        batch_size: int,
        max_cache_length: int,
    ) -> Any:
        config, arguments, mode = generation_config, model_kwargs, generation_mode
        prompt = prompt_length(config, arguments, 0)
        # A caller may pass only the new tokens, which is all that `max_cache_length` counts.
        whole = prompt + config.max_new_tokens - 1 if config.max_new_tokens else 0
        cache = arguments.get("cache", arguments.get("past_key_values"))
        self._before_any_loop(mode, cache, max(max_cache_length, whole))
        usual = super()._prepare_cache_for_generation  # type: ignore[misc]
        return usual(config, arguments, mode, batch_size, max_cache_length)

    def _valid_auto_compile_criteria(self, model_kwargs: Any, generation_config: Any) -> bool:
        """transformers would enter inductor by itself, for any cache of a fixed size."""
        usual = super()._valid_auto_compile_criteria  # type: ignore[misc]
        is_asked = generation_config.compile_config is not None
        return is_asked and usual(model_kwargs, generation_config)

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        given = (input_ids, logits_processor, stopping_criteria, generation_config)
        result = self._own_loop(*given, synced_gpus, streamer, model_kwargs)
        usual = super()._sample  # type: ignore[misc]
        return usual(*given, synced_gpus, streamer, **model_kwargs) if result is None else result

    def _validate_generation_mode(self, generation_mode: Any, *others: Any) -> None:
        """Older releases refuse drafts for a recurrent model, which only their own loop must."""
        modes = type(generation_mode)
        mode = modes.SAMPLE if generation_mode == modes.ASSISTED_GENERATION else generation_mode
        super()._validate_generation_mode(mode, *others)  # type: ignore[misc]

    def _assisted_decoding(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        inputs_tensor: Tensor | None = None,
        assistant_model: Any = None,
        assistant_tokenizer: Any = None,
        tokenizer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        usual: Any = super()
        given = (input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus)

        def in_usual_loop() -> Any:
            mode = generation_config.get_generation_mode(assistant_model)
            usual._validate_generation_mode(mode, generation_config, {})
            others = (streamer, inputs_tensor, assistant_model, assistant_tokenizer, tokenizer)
            return usual._assisted_decoding(*given, *others, **model_kwargs)

        def without_drafts() -> Any:
            return self._sample(*given, streamer, **model_kwargs)

        assistance = Assistance(assistant_model, assistant_tokenizer, in_usual_loop, without_drafts)
        return self._own_loop(*given, streamer, model_kwargs, assistance)


# Caches

# A recurrent layer's states, each a dict of tensors; and all that it holds, with its count.
STATE_FIELDS = ("conv_states", "recurrent_states")
RECURRENT_FIELDS = (*STATE_FIELDS, "cumulative_length_linear")
_KNOWN_LAYERS = re.compile(
    r"(Dynamic|Static)(SlidingWindow)?Layer|LinearAttention(And\w+Attention)?Layer|DummyLayer"
)


def records_past(parts: Iterable[Any]) -> bool:
    """Whether any of these caches or layers keeps its earlier states, to be cropped later."""
    return any(getattr(part, "record_past", False) for part in parts)


def why_cache_is_unknown(cache: Any) -> str | None:
    """None for one that holds plain keys, values and recurrent states, and nothing else."""
    if type(cache) not in (cache_utils.Cache, cache_utils.DynamicCache, cache_utils.StaticCache):
        return f"its cache is a {type(cache).__name__}"
    for kind in map(type, cache.layers):
        if not _KNOWN_LAYERS.fullmatch(kind.__name__) or kind.__module__ != cache_utils.__name__:
            return f"its cache has a {kind.__name__}"
    if records_past((cache, *cache.layers)):
        return "its cache records its past"
    if cache.offloading:
        return "its cache is offloaded"
    extras = vars(cache).keys() - vars(cache_utils.DynamicCache()).keys() - {"_is_user_defined"}
    return f"it keeps {min(extras)} on its cache" if extras else None


def dynamic_layer(window: int, static: Any = None) -> Any:
    """One with no keys yet, but with a copy of any recurrent state that `static` has beside its."""
    utils: Any = cache_utils
    if not isinstance(static, utils.LinearAttentionLayer):
        return utils.DynamicSlidingWindowLayer(window) if window else utils.DynamicLayer()
    made = (
        utils.LinearAttentionAndSlidingWindowAttentionLayer(window)
        if window
        else utils.LinearAttentionAndFullAttentionLayer()
    )
    recurrent = {name: getattr(static, name) for name in vars(utils.LinearAttentionLayer())}
    vars(made).update(copy.deepcopy(recurrent))
    return made


def set_length(layer: Any, length: int) -> None:
    """Of an attention layer, wherever it is more than the number of its keys."""
    for name in {"cumulative_length", "cumulative_length_int"} & vars(layer).keys():
        if isinstance(count := getattr(layer, name), Tensor):
            count.fill_(length)
        else:
            setattr(layer, name, length)


def recurrent_count(layer: Any) -> Tensor | None:
    """In newer releases a layer with a convolution counts its tokens, on the device."""
    is_counting = getattr(layer, "conv_states", {}).get(0) is not None
    return vars(layer).get("cumulative_length_linear") if is_counting else None


def with_recurrent_count(layer: Any, count: Tensor) -> Any:
    """A copy that shares all else."""
    made = copy.copy(layer)
    made.cumulative_length_linear = count
    return made


def is_callers_cache(cache: Any) -> bool:
    """Whether it was passed to `generate`, and not made there."""
    return bool(getattr(cache, "_is_user_defined", False))
