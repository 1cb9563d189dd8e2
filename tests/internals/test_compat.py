"""What the package assumes of each private name of transformers, and that compat.py has them all.

A failure here says which name a new release of transformers has dropped or changed.
"""

import ast
import inspect
import json
import re
import subprocess
import sys
from functools import wraps
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.quantizers import AutoHfQuantizer

import torch_metalq as mq
from tests.support.families import tiny_family
from tests.support.generating import Recorder
from tests.support.models import tiny_model
from torch_metalq._hf import compat
from torch_metalq._hf.generation import cache_argument

PACKAGE = Path(mq.__file__).parent
COMPAT = Path(compat.__file__)
SERVING_COMPAT = COMPAT.parent / "serving" / "compat.py"
RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
IDS = torch.tensor([[3, 14, 15, 9]])

# What the packages below _hf use, since they cannot import compat.py.
ELSEWHERE = {
    "_nn/": {
        "_experts_implementation",
        "_apply_gate",
        "_default_apply_gate",
        "_apply_post_expert_norm",
    },
    "_fuse/": {"_attn_implementation"},
}
EXPORTING = ("transformers", "transformers.generation", "transformers.quantizers")

# The names that have a test.
TESTED = set()


def relies_on(*names):
    """Whatever goes wrong in the test is reported as a change in these names."""
    TESTED.update(names)

    def decorate(test):
        @wraps(test)
        def checked(**fixtures):
            try:
                test(**fixtures)
            except Exception as error:
                raise AssertionError(
                    f"transformers {transformers.__version__} has dropped or changed "
                    f"{' or '.join(names)}; see {COMPAT}"
                ) from error

        return checked

    return decorate


def moe_model(kind="qwen3_moe", **settings):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return tiny_model(kind, **sizes | settings)


def inside_generate(model, look, **settings):
    """What `look(config, arguments)` gives in the place of transformers' own loop."""

    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **arguments):
        return look(generation_config, arguments)

    return model.generate(IDS, custom_generate=loop, max_new_tokens=3, **settings)


@relies_on("QuantizationConfigMixin", "LOADING_ATTRIBUTES_CONFIG_TYPES", "auto")
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_a_loading_attribute_reaches_a_checkpoints_config():
    stored, given = mq.MetalQConfig("q4_0").to_dict(), mq.MetalQConfig(expert_budget="50%")
    merged = AutoHfQuantizer.merge_quantization_configs(stored, given)
    assert isinstance(merged, compat.QuantizationConfigMixin)
    assert (merged.format, merged.expert_budget) == ("q4_0", "50%")


@relies_on("_get_dtype_plan")
def test_some_weights_load_wider_than_the_model():
    config = transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1, num_heads=1)
    dtypes = compat.loading_dtypes(transformers.T5Model(config).half(), torch.float16)
    wider = {key.split(".")[-2] for key, dtype in dtypes.items() if dtype == torch.float32}
    assert wider == {"wo"}


@relies_on("get_model_conversion_mapping")
def test_only_rules_that_change_tensors_have_operations():
    rules = compat.weight_conversions(tiny_model("mixtral"))
    key = "model.layers.0.block_sparse_moe.gate.weight"
    for rule in (rule for rule in rules if not hasattr(rule, "operations")):
        key = rule.rename_source_key(key)[0]
    assert key == "model.layers.0.mlp.gate.weight"
    assert any(hasattr(rule, "operations") for rule in rules)


@relies_on("_weight_conversions")
def test_saving_undoes_those_rules_unless_told(tmp_path):
    model = tiny_model("mixtral")
    for tell, is_merged in ((compat.save_as_held, True), (compat.save_as_usual, False)):
        tell(model)
        model.save_pretrained(tmp_path)
        keys = load_file(tmp_path / "model.safetensors")
        assert ("model.layers.0.mlp.experts.gate_up_proj" in keys) == is_merged


@relies_on("rename_source_key", "dot_natural_key")
def test_the_rules_can_make_one_tensor_at_a_time(tmp_path):
    # One merges more than ten experts, and the other splits its checkpoint's matrices.
    for model in (moe_model(num_experts=12), tiny_family("hrm_text")):
        model.save_pretrained(tmp_path)
        stored, own = load_file(tmp_path / "model.safetensors"), dict(model.named_parameters())
        assert own.keys() - stored.keys()
        readers = compat.converted_readers(model, {key: t.clone for key, t in stored.items()})
        assert all(torch.equal(readers[key](), tensor) for key, tensor in own.items())


@relies_on("_keys_to_ignore_on_load_unexpected")
def test_a_model_knows_the_keys_that_it_passes_over():
    model = tiny_model("gpt_neox")
    assert compat.is_expected_key(model, "gpt_neox.layers.0.attention.masked_bias")
    assert not compat.is_expected_key(model, "gpt_neox.layers.0.attention.dense.bias")


@relies_on("_keys_to_ignore_on_load_unexpected", "_is_hf_initialized")
def test_a_parameter_can_be_left_unloaded(tmp_path):
    class Hiding(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            linear = self.model.layers[0].mlp.up_proj
            vars(linear)["weight"] = hidden = torch.full(linear.weight.shape, 7.0, device="cpu")
            del linear._parameters["weight"]
            compat.leave_unloaded(self, {"model.layers.0.mlp.up_proj.weight": hidden})

    tiny_model().save_pretrained(tmp_path)
    model, loading = Hiding.from_pretrained(tmp_path, output_loading_info=True)
    assert not loading["unexpected_keys"]
    linear = model.model.layers[0].mlp.up_proj
    compat.initialise(model, linear)
    assert (linear.weight == 7).all()


@relies_on("_init_weights")
def test_rotary_frequencies_can_be_computed_again():
    model = tiny_model()
    rotary = model.model.rotary_emb
    expected = rotary.inv_freq.clone()
    rotary.inv_freq = torch.zeros_like(expected)
    compat.initialise(model, rotary)
    assert torch.equal(rotary.inv_freq, expected)


@relies_on("Qwen3MoeExperts", "_experts_implementation")
def test_the_float_experts_use_grouped_mm():
    config = transformers.Qwen3MoeConfig(num_experts=2, hidden_size=16, moe_intermediate_size=16)
    experts = compat.grouped_mm_experts(config)
    with torch.no_grad(), torch.profiler.profile() as profile:
        experts(torch.ones(1, 16), torch.tensor([[1]]), torch.ones(1, 1))
    assert any("grouped_mm" in event.name for event in profile.events())


@relies_on("generate_merges")
def test_merges_follow_from_a_vocabulary():
    vocabulary = {"a": 0, "b": 1, "ab": 2}
    assert compat.generate_merges(vocabulary, dict.fromkeys(vocabulary, 0.0)) == [("a", "b")]


@relies_on(
    *("ALL_ATTENTION_FUNCTIONS", "ALL_MASK_ATTENTION_FUNCTIONS"),
    "_attn_implementation_internal",
)
def test_a_model_looks_up_attention_and_masks_by_the_configs_name():
    model, calls = tiny_model(), []
    expected = model(IDS).logits
    assert compat.attention_name(model.config) == "sdpa"

    def noting(function):
        return lambda *args, **kwargs: (calls.append(function), function(*args, **kwargs))[1]

    transformers.AttentionInterface.register("noted", noting(sdpa_attention_forward))
    transformers.AttentionMaskInterface.register("noted", noting(compat.sdpa_mask))
    assert "noted" in compat.attention_functions()
    assert "noted" in compat.ALL_MASK_ATTENTION_FUNCTIONS
    compat.set_attention_name(model.config, "noted")
    assert torch.equal(model(IDS).logits, expected)
    assert calls == [compat.sdpa_mask, *[sdpa_attention_forward] * 2]


@relies_on("CacheLayerMixin")
def test_the_packed_layer_has_all_that_a_caches_layer_must():
    layer, _ = mq.QuantKVCache(tiny_model()).layers
    assert isinstance(layer, compat.CacheLayerMixin)
    assert isinstance(transformers.DynamicLayer(), compat.CacheLayerMixin)


@relies_on("eager_attention_forward")
def test_eager_attention_is_a_global_of_the_models_file():
    attention = tiny_model().model.layers[0].self_attn
    query, (key, value) = torch.randn(1, 4, 1, 16), torch.randn(2, 1, 2, 3, 16)
    found, expected = (
        attend(attention, query, key, value, None, scaling=0.25)[0]
        for attend in (compat.eager_attention(attention), sdpa_attention_forward)
    )
    torch.testing.assert_close(found, expected)


@relies_on("_upcast_and_reordered_attn")
def test_gpt2_has_a_second_eager_attention():
    attention = tiny_model("gpt2", reorder_and_upcast_attn=True).transformer.h[0].attn
    # These scores overflow float16.
    query = torch.full((1, 4, 1, 16), 200.0, dtype=torch.float16)
    found, _ = compat.eager_attention(attention)(attention, query, query, query, None)
    assert found.transpose(1, 2).equal(query)


@relies_on("_global_mapping")
def test_not_every_attention_has_a_mask_function():
    assert compat.has_mask_function("sdpa")
    assert not compat.has_mask_function("paged|eager")


@relies_on("_attn_implementation")
def test_flash_attention_loads_its_kernel_by_the_configs_name(monkeypatch):
    from transformers.integrations import flash_attention

    def kernel(*_, attn_implementation, **__):
        return attn_implementation

    monkeypatch.setattr(flash_attention, "_flash_attention_forward", kernel)
    module = compat.under_attention_name(tiny_model().model.layers[0].self_attn, "other")
    query = torch.ones(1, 4, 1, 16)
    assert flash_attention.flash_attention_forward(module, query, query, query, None)[0] == "other"


@relies_on("sdpa_mask", "causal_mask_function", "sliding_window_causal_mask_function")
def test_masks_are_made_from_functions_of_position():
    def visible(function):
        sizes = {"batch_size": 1, "q_length": 2, "q_offset": 2, "kv_length": 4, "kv_offset": 0}
        mask = compat.sdpa_mask(**sizes, mask_function=function, allow_is_causal_skip=False)
        return mask[0, 0].int().tolist()

    assert visible(compat.causal_mask_function) == [[1, 1, 1, 0], [1, 1, 1, 1]]
    assert visible(compat.sliding_window_causal_mask_function(2)) == [[0, 1, 1, 0], [0, 0, 1, 1]]


@relies_on("create_masks_for_generate")
def test_a_models_masks_can_be_made_beforehand():
    kinds = ["sliding_attention", "full_attention"]
    config = tiny_model("gemma3_text", layer_types=kinds, sliding_window=2).config
    padding, positions = torch.tensor([[0, 1, 1, 1]]), torch.arange(4)[None]
    masks = compat.create_masks_for_generate(config, torch.empty(1, 4, 0), padding, None, positions)
    assert [masks[kind][0, 0, -1].tolist() for kind in kinds] == [[0, 0, 1, 1], [0, 1, 1, 1]]


@relies_on("_can_set_attn_implementation")
def test_a_model_tells_whether_it_uses_the_attention_interface():
    class Unmarked(transformers.LlamaForCausalLM):
        __module__ = transformers.LlamaForCausalLM.__module__
        is_backend_compatible = staticmethod(lambda: False)

    assert compat.uses_attention_interface(Unmarked(tiny_model().config))
    assert not compat.uses_attention_interface(tiny_model("bloom"))


@relies_on("_is_stateful")
def test_a_recurrent_model_is_marked_or_lists_its_layers():
    with torch.device("meta"):
        model = tiny_model("mamba")
    assert compat.is_marked_recurrent(model) or RELEASE > (5, 17)
    assert compat.is_marked_recurrent(model) or set(model.config.layer_types) == {
        "linear_attention"
    }
    assert not compat.is_marked_recurrent(tiny_model())


@relies_on("LinearAttentionLayer")
def test_a_recurrent_layer_of_a_cache_is_known_by_its_class():
    model = tiny_model("lfm2", layer_types=["conv", "full_attention"])
    cache = transformers.DynamicCache(config=model.config)
    recurrent, attending = cache.layers
    assert type(recurrent) is compat.LinearAttentionLayer
    assert not isinstance(recurrent, compat.CacheLayerMixin)
    assert not isinstance(attending, compat.LinearAttentionLayer)
    assert (recurrent.number_of_states, recurrent.record_past) == (1, False)
    assert recurrent.has_previous_state == {0: False}
    model(IDS, **{cache_argument(): cache})
    assert recurrent.has_previous_state == {0: True}


@relies_on("AutoImageProcessor", "get_video_processor_config", "cached_file")
@relies_on("PushToHubMixin", "is_torchvision_available")
def test_a_processors_parts_are_read_without_torchvision():
    with TemporaryDirectory() as folder:
        pictures = {"image_processor_type": "CLIPImageProcessor", "image_mean": [0.1, 0.2, 0.3]}
        Path(folder, "preprocessor_config.json").write_text(json.dumps(pictures))
        videos = Path(folder, "video_preprocessor_config.json")
        videos.write_text('{"fps": 3}')
        loaded = compat.auto_image_processor().from_pretrained(folder)
        assert list(loaded.image_mean) == pictures["image_mean"]
        assert compat.video_processor_settings(folder) == {"fps": 3}
        assert compat.cached_file(folder, videos.name) == str(videos)
    assert isinstance(loaded, compat.PushToHubMixin)
    assert compat.is_torchvision_available() == (find_spec("torchvision") is not None)


@relies_on("PromptLookupCandidateGenerator")
def test_look_up_gives_what_followed_the_longest_match():
    ids = torch.tensor([[1, 2, 7, 5, 1, 2, 8, 9, 6, 5, 1, 2]])
    assert compat.prompt_lookup(2, 3)(ids)[0, 12:].tolist() == [8, 9]
    assert compat.prompt_lookup(2, 2)(ids)[0, 12:].tolist() == [7, 5]


@relies_on("_assisted_decoding", "_validate_generation_mode")
def test_assisted_generation_takes_the_arguments_that_we_pass_on():
    ours, theirs = (
        list(inspect.signature(kind._assisted_decoding).parameters)
        for kind in (compat.OwnLoop, transformers.GenerationMixin)
    )
    assert ours == theirs
    checked = inspect.signature(transformers.GenerationMixin._validate_generation_mode).parameters
    assert list(checked)[1:] == ["generation_mode", "generation_config", "generation_mode_kwargs"]


@relies_on("generation_mode_kwargs")
def test_what_generate_withholds_is_in_its_frame():
    class Streamer:
        def put(self, _): ...

    names, streamer = ("streamer", "assistant_model", "synced_gpus"), Streamer()
    given = {"streamer": streamer, "assistant_model": None, "synced_gpus": False}
    found = inside_generate(tiny_model(), lambda *_: compat.withheld_arguments(names), **given)
    assert found == given
    assert compat.withheld_arguments(names) is None


@relies_on("_mask_length")
def test_the_prompts_length_outlives_a_mask_of_ones():
    def look(config, arguments):
        return compat.prompt_length(config, arguments, default=-1)

    assert inside_generate(tiny_model(), look, attention_mask=torch.ones_like(IDS)) == 4


@relies_on("_pad_token_tensor")
def test_generate_prepares_the_padding_token():
    token = inside_generate(tiny_model(), lambda c, _: compat.padding_token(c), pad_token_id=5)
    assert token.tolist() == 5


@relies_on("_prefill", "_update_model_kwargs_for_generation")
def test_a_step_follows_the_prefill():
    model = tiny_model()

    def look(config, arguments):
        outputs = compat.prefill(model, IDS, config, arguments)
        return outputs.logits, compat.next_arguments(model, outputs, arguments)

    logits, arguments = inside_generate(model, look)
    torch.testing.assert_close(logits[:, -1], model(IDS).logits[:, -1])
    assert arguments[cache_argument()].get_seq_length() == 4
    assert arguments["position_ids"][0, -1] == 4
    assert not compat.has_foreign_preparation(model)
    own = type("Own", (type(model),), {"_update_model_kwargs_for_generation": lambda *_: None})
    assert compat.has_foreign_preparation(own(model.config))
    assert compat.next_arguments(model, compat.ModelOutput(), arguments)["position_ids"][0, -1] == 5


@relies_on("_sample", "_prepare_cache_for_generation", "_valid_auto_compile_criteria")
def test_a_subclass_takes_the_loop_and_is_told_the_length_first():
    seen = []

    class Own(compat.OwnLoop, transformers.LlamaForCausalLM):
        def _before_any_loop(self, mode, cache, final_length):
            seen.append((mode.value, cache, final_length))

        def _own_loop(self, ids, processors, criteria, config, synced_gpus, streamer, arguments):
            seen.append((streamer, self._valid_auto_compile_criteria(arguments, config)))

    model, streamer = Own(tiny_model(eos_token_id=None).config), Recorder()
    cache = transformers.StaticCache(model.config, 9)
    ids = model.generate(IDS, max_new_tokens=3, streamer=streamer, **{cache_argument(): cache})
    assert (seen, ids.shape) == ([("greedy_search", cache, 6), (streamer, False)], (1, 7))
    assert compat.has_usual_loop(transformers.LlamaForCausalLM)
    assert not compat.has_usual_loop(Own)
    assert "self._valid_auto_compile_criteria(" in inspect.getsource(type(tiny_model())._sample)


@relies_on("_can_compile_fullgraph")
def test_a_model_says_whether_it_takes_a_static_cache():
    assert compat.supports_static_cache(transformers.LlamaForCausalLM)
    assert not compat.supports_static_cache(transformers.GPTNeoForCausalLM)


@relies_on("cache_utils", "ModelOutput")
def test_the_layers_of_its_caches_hold_what_we_take_over():
    model = tiny_model("lfm2", layer_types=["conv", "full_attention"])
    cache = model(IDS, use_cache=True)[cache_argument()]
    assert compat.why_cache_is_unknown(cache) is None
    held = {name for name, v in vars(cache.layers[0]).items() if "tensor(" in repr(v)}
    assert "conv_states" in held
    assert held <= set(compat.RECURRENT_FIELDS)
    assert compat.recurrent_count(cache.layers[1]) is None
    if (count := compat.recurrent_count(cache.layers[0])) is not None:
        assert compat.with_recurrent_count(cache.layers[0], count + 2).get_seq_length() == count + 2
        assert cache.layers[0].get_seq_length() == IDS.shape[1]
    assert (count is None) == (held == {"conv_states"})
    config = tiny_model("mistral", sliding_window=3).config
    static = transformers.StaticCache(config, 9).layers[0]
    for layer in (compat.dynamic_layer(3), static, transformers.StaticLayer(9)):
        layer.update(*torch.ones(2, 1, 2, 2, 16))
        compat.set_length(layer, 5)
        assert layer.get_seq_length() == 5
    cache.stashed = 1
    assert compat.why_cache_is_unknown(cache) == "it keeps stashed on its cache"


def test_only_phi_3s_family_drops_its_cache():
    phi = tiny_model("phi3", pad_token_id=0, original_max_position_embeddings=4)
    assert compat.length_that_drops_the_cache(phi) == 4
    assert compat.length_that_drops_the_cache(tiny_model()) is None
    held = {cache_argument(): phi(IDS, use_cache=True)[cache_argument()]}
    inputs = phi.prepare_inputs_for_generation(IDS.repeat(1, 2)[:, :5], **held)
    assert inputs.get(cache_argument()) is None


@relies_on("_optimize_model_for_decode")
def test_decoding_enters_whatever_transformers_own_loop_does():
    model = tiny_model()
    entered = re.findall(r"with self\.(\w+)\(", inspect.getsource(type(model)._sample))
    assert entered == [name for name in ["_optimize_model_for_decode"] if hasattr(model, name)]
    with compat.decoding(model):
        assert model(IDS).logits.isfinite().all()


@relies_on("_is_user_defined")
def test_generate_marks_a_callers_cache():
    def is_callers(_, arguments):
        return compat.is_callers_cache(arguments[cache_argument()])

    model = tiny_model()
    assert not inside_generate(model, is_callers)
    assert inside_generate(model, is_callers, **{cache_argument(): transformers.DynamicCache()})


@relies_on("ExpertsInterface", "_experts_implementation", "_apply_gate", "_default_apply_gate")
def test_experts_leave_all_to_a_registered_implementation_and_have_a_gate():
    experts = moe_model().model.layers[0].mlp.experts
    compat.register_experts("echo", lambda *arguments: arguments)
    experts.config._experts_implementation = "echo"
    assert experts(1, 2, 3) == (experts, 1, 2, 3)
    assert experts._apply_gate.__name__ == "_default_apply_gate"
    gate, up = (both := torch.randn(3, 8)).chunk(2, dim=-1)
    assert torch.equal(experts._apply_gate(both), experts.act_fn(gate) * up)


@relies_on("_apply_post_expert_norm")
def test_a_norm_after_each_expert_gets_rows_and_ids():
    experts, calls = moe_model().model.layers[0].mlp.experts, []
    if not hasattr(experts, "has_post_expert_norm"):
        assert RELEASE < (5, 27)
        pytest.skip("this release has no such norm")
    experts.has_post_expert_norm = True
    experts._apply_post_expert_norm = lambda rows, ids: (calls.append(ids.tolist()), rows * 0)[1]
    assert not experts(torch.ones(1, 64), torch.tensor([[1, 3]]), torch.ones(1, 2)).any()
    assert calls == [[1, 3]]


@relies_on("output_capturing_hook")
def test_asking_for_hidden_states_leaves_hooks_of_one_name():
    model = tiny_model()
    model(IDS, output_hidden_states=True)
    hooks = model.model.layers[0].self_attn._forward_hooks.values()
    assert {hook.__name__ for hook in hooks} == {"output_capturing_hook"}


@relies_on("apply_rotary_pos_emb", "_attn_implementation")
def test_attention_takes_its_functions_from_its_own_file(monkeypatch):
    model, calls = tiny_model(num_hidden_layers=1), []
    source = sys.modules[type(model.model.layers[0].self_attn).forward.__module__]

    def noting(name, function):
        return lambda *args, **kwargs: (calls.append(name), function(*args, **kwargs))[1]

    names = ["apply_rotary_pos_emb", "eager_attention_forward"]
    for name in names:
        monkeypatch.setattr(source, name, noting(name, getattr(source, name)))
    model.set_attn_implementation("eager")
    model(IDS)
    assert calls == names
    assert model.config._attn_implementation == "eager"
    assert source.ALL_ATTENTION_FUNCTIONS is compat.attention_functions()


@pytest.mark.slow
def test_importing_compat_first_does_not_import_the_quantizers():
    """Their import brings in our quantizer, which needs the whole of compat.py."""
    code = "import sys, torch_metalq._hf.compat; print('transformers.quantizers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@relies_on(
    *("ChatCompletionHandler", "CompletionHandler", "ResponseHandler", "build_server"),
    *("Detokenizer", "GenerationState", "Modality", "_StreamError", "get_response_template"),
)
def test_the_servers_handlers_leave_generation_to_an_engine():
    """tests/api/test_serve.py runs each of them."""
    if RELEASE < (5, 27) or not find_spec("fastapi"):
        pytest.skip("needs the serve extra")
    from torch_metalq._hf.serving import compat as serving
    from torch_metalq._hf.serving.exchange import Exchange

    ours = inspect.getsource(Exchange)
    for kind in (serving.ChatCompletionHandler, serving.CompletionHandler, serving.ResponseHandler):
        source = "".join(map(inspect.getsource, kind.__mro__[:2]))
        asked = set(re.findall(r"\b(?:engine|model_manager)\.(\w+)", source))
        assert {"get_engine", "generate_streaming", "generate_non_streaming"} <= asked
        assert [name for name in asked if name not in ours] == []
    assert [*inspect.signature(serving.build_server).parameters][:4] == [
        *("model_manager", "chat_handler", "completion_handler", "response_handler")
    ]
    assert {"put_token", "end", "cancel"} <= vars(serving.Detokenizer).keys()
    assert "context_length" in vars(serving.GenerationState)
    assert serving.Modality.LLM is not serving.Modality.VLM
    assert serving.StreamError("cause").msg == "cause"
    template = serving.get_response_template(None, transformers.Qwen3Config())
    assert template["fields"]["tool_calls"]["close"] == "</tool_call>"


def private_names_of_transformers():
    """Those that its files beside the models define, and torch's modules and tensors do not."""
    home = Path(transformers.__file__).parent
    folders = ("", "generation", "integrations", "quantizers", "utils")
    text = "".join(file.read_text() for f in folders for file in (home / f).glob("*.py"))
    defined = re.findall(r"(?:def |\.|^ {4})(_[a-z]\w*)(?:\(self|\(cls| =|: )", text, re.MULTILINE)
    of_torch = {*dir(nn.Module()), *dir(nn.Parameter()), *dir(torch), "_metadata", "_is_param"}
    of_accelerate = {"_old_forward"}
    return {*defined, *TESTED} - of_torch - of_accelerate


def private_uses(file, private):
    """The names that a file takes from transformers."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    used = {name for name in used & private if name.startswith("_")}
    for node in nodes:
        if isinstance(node, ast.Import):
            used |= {alias.name for alias in node.names if alias.name.startswith("transformers.")}
        elif isinstance(node, ast.ImportFrom) and re.match(r"transformers\b", node.module or ""):
            names = {alias.name for alias in node.names}
            used |= names & TESTED if node.module in EXPORTING else names
    return used


def own_names(files):
    """What the package defines for itself. Some of it happens to have a namesake there."""
    text = "".join(file.read_text() for file in files)
    return set(re.findall(r"(?:def |self\.|^ {4})(_[a-z]\w*)(?:\(| =|,|: )", text, re.MULTILINE))


def test_no_other_file_uses_a_private_name_and_each_has_a_test(**fixtures):
    files = list(PACKAGE.rglob("*.py"))
    private = private_names_of_transformers() - (own_names(files) - TESTED)
    assert private_uses(COMPAT, private) - TESTED == set(), "these need a test in this file"
    assert "_prefill" in private_uses(COMPAT, private)
    assert private_uses(SERVING_COMPAT, private) <= TESTED, "these need a test in this file"
    strays = {}
    for file in set(files) - {COMPAT, SERVING_COMPAT}:
        path = file.relative_to(PACKAGE).as_posix()
        allowed = (names for start, names in ELSEWHERE.items() if path.startswith(start))
        if names := private_uses(file, private) - next(allowed, set()):
            strays[path] = names
    assert strays == {}, "these private names of transformers belong in _hf/compat.py"
