"""Fused models against unfused ones, and all that must keep working once a model is fused."""

import copy
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torch_metalq as mq
from tests.support.gguf_fixtures import fixture
from tests.support.models import CACHE, decoded_twin, fill_repeatably, tiny_model
from tests.support.references import CPU_BOUND, TILED_BOUNDS, relative_error
from tests.support.targets import DEVICES, parametrize, quick_compiler_for

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

IDS = torch.arange(3, 17).view(2, -1)
FOUR = ["qkv_linear", "residual_linear", "gated_linear", "residual_linear"]
ATTENTION = ("norm + qkv", "rotary", "output + residual")
EVERYTHING = (*ATTENTION, "norm + gate + up", "down + residual")
# Every expert is chosen, so that rounding cannot change the routing.
EXPERTS = {"num_local_experts": 2, "num_experts": 2, "num_experts_per_tok": 2}
MODELS = {
    "llama": ({"attention_bias": True, "mlp_bias": True}, EVERYTHING),
    "qwen2": ({}, EVERYTHING),
    "qwen3": ({}, EVERYTHING),
    "gemma3_text": (
        {"sliding_window": 4, "sliding_window_pattern": 2},
        ("norm + qkv", "rotary", "norm + gate + up"),
    ),
    "phi3": ({"partial_rotary_factor": 0.5}, EVERYTHING),
    "granitemoe": (EXPERTS | {"residual_multiplier": 0.3, "attention_multiplier": 0.2}, ATTENTION),
    "qwen3_moe": (EXPERTS | {"moe_intermediate_size": 32}, ATTENTION),
}
OTHER_MODELS = {
    "granite": ({"residual_multiplier": 0.3}, EVERYTHING),
    "mistral": ({"sliding_window": 4}, EVERYTHING),
    "mixtral": (EXPERTS, ATTENTION),
    "qwen2_moe": (EXPERTS | {"moe_intermediate_size": 32}, ATTENTION),
    "olmoe": (EXPERTS, ATTENTION),
    "gemma2": (
        {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
        ("norm + qkv", "rotary", "norm + gate + up"),
    ),
    "hunyuan_v1_dense": ({}, EVERYTHING),
    # Its second layer has no rotary embedding.
    "smollm3": ({"no_rope_layer_interval": 2}, (EVERYTHING[0], *EVERYTHING[2:])),
    "ministral3": ({}, EVERYTHING[3:]),
    "olmo2": ({}, ("qkv", "rotary", "gate + up")),
    "glm4": ({}, ("norm + qkv", "norm + gate + up")),
    "gpt_oss": (EXPERTS, ("norm + qkv", "output + residual")),
    "llama4_text": (EXPERTS | {"intermediate_size_mlp": 96}, None),
    "cohere": ({}, None),
    "gpt2": ({}, None),
}


def float_model(kind="llama", **settings):
    settings = (MODELS | OTHER_MODELS)[kind][0] | settings
    model = tiny_model(kind, pad_token_id=0, bos_token_id=1, eos_token_id=2, **settings)
    return fill_repeatably(model)


def fused_and_not(kind="llama", device="cpu", **settings):
    """In bf16 blocks no activation is rounded to int8, so the two must agree very closely."""
    unfused = float_model(kind, **settings)
    mq.quantize_model(unfused, "bf16")
    fused = copy.deepcopy(unfused.to(device))
    mq.fuse(fused)
    return fused, unfused


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids.to(model.device)).logits.cpu()


@torch.no_grad()
def prefill_and_decode(model, padding):
    """The logits of all but the padding, the last two tokens decoded one at a time."""
    ids, mask = IDS[: len(padding)], torch.arange(7) >= torch.tensor(padding)[:, None]
    cache, steps = transformers.DynamicCache(config=model.config), []
    for start, end in ((0, 5), (5, 6), (6, 7)):
        new, seen = (t.to(model.device) for t in (ids[:, start:end], mask[:, :end].long()))
        steps.append(model(new, attention_mask=seen, past_key_values=cache).logits.cpu())
    return torch.cat(steps, dim=1)[mask]


def assert_agree(found, expected):
    # A GPU's matrix units round their inputs.
    bound = 1e-4 if DEVICES == ["cpu"] else TILED_BOUNDS[torch.float32]
    assert relative_error(found, expected) < bound


class Dispatched(TorchDispatchMode):
    """The name of every operator that runs, views aside."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def operators(model):
    with Dispatched() as seen:
        logits(model)
    return Counter(seen.names)


@parametrize("device", DEVICES)
@parametrize("kind", MODELS)
def test_fused_logits_are_the_unfused_ones(device, kind):
    fused, unfused = fused_and_not(kind, device)
    assert mq.fuse(fused).fused["model.layers.1"] == MODELS[kind][1]
    for padding in ([0], [0, 0], [0, 3]):
        assert_agree(prefill_and_decode(fused, padding), prefill_and_decode(unfused, padding))
    assert operators(fused)["qkv_linear"] == 2


@parametrize(
    "device, dtype, kind",
    [
        *product(["cpu"], [torch.float32, torch.bfloat16], MODELS),
        # Each further case would compile a further set of shaders.
        *product(DEVICES[1:], [torch.bfloat16], ["llama"]),
    ],
)
def test_fused_logits_keep_the_contract_in_a_mix_of_formats(device, dtype, kind):
    # As transformers initialises it, a model does not amplify each product's rounding.
    original = float_model(kind)
    for parameter in original.parameters():
        parameter.data.mul_(0.1) if parameter.dim() > 1 else parameter.data.pow_(0.25)
    model = copy.deepcopy(original)
    overrides = {"down_proj": "q8_0", "qkv_proj" if kind == "phi3" else "v_proj": "q5_1"}
    mq.quantize_model(model, "q4_0", overrides=overrides)
    exact = prefill_and_decode(decoded_twin(original, model), [0, 3])
    before = prefill_and_decode(model.to(device, dtype), [0, 3])
    mq.fuse(model)
    after = prefill_and_decode(model, [0, 3])
    # The bound is one product's, so a whole model may miss it unfused too.
    bound = CPU_BOUND if device == "cpu" else TILED_BOUNDS[dtype]
    assert relative_error(after, exact) < max(bound, 1.25 * relative_error(before, exact))
    # In bfloat16 the two round at different points, so each is judged by the exact logits alone.
    assert dtype is torch.bfloat16 or relative_error(after, before) < bound


@parametrize("kind", OTHER_MODELS)
def test_other_architectures_are_fused_as_far_as_they_fit(kind):
    fused, unfused = fused_and_not(kind)
    assert mq.fuse(fused).fused.get("model.layers.1") == OTHER_MODELS[kind][1]
    assert_agree(prefill_and_decode(fused, [0, 3]), prefill_and_decode(unfused, [0, 3]))


@parametrize("device", DEVICES)
@parametrize("format", ["q4_0", "bf16"])
def test_a_llama_layer_is_four_launches_beside_rotary_cache_and_attention(device, format):
    def marker(module, query, *args, **kwargs):
        seen.names.append("attention")
        return query.transpose(1, 2), None

    class Cache:
        def update(self, keys, values, *args, **kwargs):
            seen.names.append("cache")
            return keys, values

    model = float_model().to(device)
    mq.quantize_model(model, format)
    mq.fuse(model)
    transformers.AttentionInterface.register("marker", marker)
    model.config._attn_implementation = "marker"
    x = torch.randn(1, 1, 64).to(device)
    angles = model.model.rotary_emb(x, torch.ones(1, 1).to(device))
    with torch.no_grad(), Dispatched() as seen:
        model.model.layers[0](x, position_embeddings=angles, **{CACHE: Cache()})
    assert seen.names == [FOUR[0], "rotary", "rotary", "cache", "attention", *FOUR[1:]]


@parametrize("kind", ["llama", "mistral", "qwen3", "gemma2", "gemma3_text", "phi3", "gpt_oss"])
def test_the_configured_attention_gets_the_caches_own_tensors_and_the_models_keywords(kind):
    class Cache(transformers.DynamicCache):
        def update(self, *args, **kwargs):
            self.returned = super().update(*args, **kwargs)
            return self.returned

    def noting(module, query, key, value, mask, **keywords):
        assert type(module) is type(unfused.model.layers[0].self_attn)
        assert key is cache.returned[0]
        assert value is cache.returned[1]
        seen.append({k: v.tolist() if torch.is_tensor(v) else v for k, v in keywords.items()})
        return query.transpose(1, 2), None

    transformers.AttentionInterface.register("noting", noting)
    fused, unfused = fused_and_not(kind)
    seen = []
    for model in (unfused, fused):
        model.config._attn_implementation, cache = "noting", Cache(config=model.config)
        with torch.no_grad(), Dispatched() as dispatched:
            model(IDS, **{CACHE: cache}, a_callers_keyword=7)
    assert dispatched.names.count("qkv_linear") == 2
    assert seen[2:] == seen[:2]
    assert seen[3]["a_callers_keyword"] == 7


def test_a_layer_takes_the_cache_by_its_older_name_too():
    x, outputs = torch.randn(1, 3, 64), []
    for model in fused_and_not():
        angles = model.model.rotary_emb(x, torch.arange(3)[None])
        cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            y = model.model.layers[0](x, position_embeddings=angles, past_key_values=cache)
        outputs.append(y)
        assert cache.get_seq_length() == 3
    assert_agree(*outputs)


@parametrize(
    "kind, name, value, stays_fused",
    [
        ("llama", "scaling", 2.0, True),
        ("gemma2", "attn_logit_softcapping", 20.0, True),
        ("gpt_oss", "sinks", nn.Parameter(torch.full((4,), 9.0)), True),
        # These send the model's own method down another branch.
        ("olmoe", "config.clip_qkv", 0.1, False),
        ("smollm3", "use_rope", 0, False),
    ],
)
def test_a_setting_of_attention_that_is_changed_later_is_obeyed(kind, name, value, stays_fused):
    fused, unfused = models = fused_and_not(kind, num_hidden_layers=1)
    before = logits(unfused)
    for attention in (model.model.layers[0].self_attn for model in models):
        owner, _, attribute = name.rpartition(".")
        setattr(attention.config if owner else attention, attribute, value)
    assert relative_error(logits(unfused), before) > 1e-2
    assert_agree(logits(fused), logits(unfused))
    assert operators(fused)["qkv_linear"] == stays_fused


@pytest.mark.slow
@parametrize("device", DEVICES)
@parametrize("kind", ["llama", "phi3", "granitemoe"])
def test_a_fused_model_compiles_once_without_a_break(device, kind):
    fused, unfused = fused_and_not(kind, device, num_hidden_layers=1)
    graphs, ids = [], IDS[:1].to(device)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(quick_compiler_for(device))(graph, inputs)

    torch._dynamo.reset()
    step = torch.compile(fused.forward, fullgraph=True, backend=backend)
    cache = transformers.StaticCache(config=fused.config, max_cache_len=8)
    with torch.no_grad():
        fused(ids[:, :4], past_key_values=cache, output_hidden_states=kind == "llama")
        found = [step(ids[:, i : i + 1].clone(), past_key_values=cache).logits for i in (4, 5, 6)]
    assert_agree(torch.cat(found, dim=1).cpu(), logits(unfused, ids)[:, 4:])
    [graph] = graphs
    called = [str(node.target).split(".")[1] for node in graph.graph.nodes if is_ours(node)]
    assert called[1:-1] == (FOUR if kind != "granitemoe" else [*FOUR[:2], "moe"])


def is_ours(node):
    return str(node.target).startswith("metalq.")


def test_the_report_says_what_was_fused_and_why_not_the_rest():
    model = float_model(num_hidden_layers=3)
    assert "quantize_model" in mq.fuse(model).left[""]
    mq.quantize_model(model, "q8_0", skip="layers.0.self_attn.k_proj")
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: None)
    report = mq.fuse(model)
    assert report.fused["model.layers.0"] == ("rotary", "output + residual", "norm + gate + up")
    assert report.left == {
        "model.layers.0.self_attn.k_proj": "it is not packed",
        "model.layers.0.mlp.down_proj": "it has hooks",
    }
    assert ["model.layers.*", "2", "fused:"] in [row.split()[:3] for row in str(report).split("\n")]
    classes = [type(module) for module in model.modules()]
    assert mq.fuse(model) == report == pickle.loads(pickle.dumps(report))
    assert [type(module) for module in model.modules()] == classes
    with pytest.raises(TypeError, match="got str"):
        mq.fuse("a model")


def test_fusing_disturbs_nothing():
    _, model = fused_and_not("phi3", resid_pdrop=0.5, attention_dropout=0.5)
    bystander, calls = copy.deepcopy(model), []
    for module in model.train().modules():
        module.register_forward_pre_hook(lambda *_: calls.append(1))
    tensors, state = model.state_dict(keep_vars=True), torch.get_rng_state()
    with nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)):
        mq.fuse(model)
    assert not calls
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in model.modules())
    assert model.config._attn_implementation == "sdpa"
    assert list(model.state_dict()) == list(tensors)
    for name, tensor in model.state_dict(keep_vars=True).items():
        assert tensor is tensors[name]
        assert torch.equal(tensor, bystander.state_dict()[name])
    assert not operators(bystander).keys() & {*FOUR, "rotary", "rms_norm"}


PARTS = "input_layernorm self_attn self_attn.k_proj self_attn.o_proj post_attention_layernorm mlp"
PARTS += " mlp.up_proj mlp.act_fn mlp.down_proj"


def halve(module, args, output):
    return (output[0] / 2, output[1]) if isinstance(output, tuple) else output / 2


@parametrize("part", PARTS.split())
@parametrize("way", ["hook", "forward"])
def test_a_part_that_is_changed_later_is_called_until_it_is_restored(part, way):
    fused, unfused = models = fused_and_not(num_hidden_layers=1)
    before = operators(fused)
    for module in (model.model.layers[0].get_submodule(part) for model in models[::-1]):
        if way == "hook":
            handle = module.register_forward_hook(halve)
        else:
            module.forward = lambda *a, own=module.forward, **k: halve(None, a, own(*a, **k))
    assert_agree(logits(fused), logits(unfused))
    assert operators(fused).keys() & set(FOUR)
    handle.remove() if way == "hook" else delattr(module, "forward")
    assert operators(fused) == before


def test_fusing_again_spares_a_wrapper_round_the_fused_method():
    fused, unfused = models = fused_and_not()
    for layer in (model.model.layers[0] for model in models):
        layer.forward = lambda *a, own=layer.forward, **k: own(*a, **k) / 2
    assert mq.fuse(fused).fused["model.layers.0"] == EVERYTHING
    assert_agree(logits(fused), logits(unfused))
    assert mq.fuse(unfused).left == {"model.layers.0": "its forward method has been replaced"}


def test_accelerates_hooks_can_come_and_go():
    _, model = fused_and_not()
    expected = logits(model)
    for module in model.modules():
        add_hook_to_module(module, ModelHook())
    mq.fuse(model)
    assert_agree(logits(model), expected)
    remove_hook_from_module(model, recurse=True)
    assert not mq.fuse(model).left
    assert_agree(logits(model), expected)
    assert operators(model)["residual_linear"] == 4


@parametrize("kind", ["pre", "backward", "global"])
def test_every_kind_of_hook_sees_the_calls_of_the_unfused_model(kind):
    def calls(model):
        names, seen = {module: name for name, module in model.named_modules()}, []
        register = {
            "pre": lambda hook: [m.register_forward_pre_hook(hook) for m in names],
            "backward": lambda hook: [m.register_full_backward_hook(hook) for m in parts],
            "global": lambda hook: [nn.modules.module.register_module_forward_hook(hook)],
        }
        parts = [model.model.layers[0].get_submodule(name) for name in PARTS.split()[2:]]
        handles = register[kind](lambda module, *_: seen.append(names.get(module)))
        try:
            model(IDS).logits.sum().backward()
        finally:
            for handle in handles:
                handle.remove()
        return Counter(seen)

    found, expected = map(calls, fused_and_not())
    assert found == expected
    assert found["model.layers.0.mlp.up_proj"] == 1


@parametrize("part", ["", "self_attn", "mlp", "input_layernorm"])
def test_a_class_that_is_patched_later_is_obeyed(part, monkeypatch):
    fused, unfused = fused_and_not()
    kind = type(unfused.model.layers[0].get_submodule(part))
    own = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *a, **k: halve(None, a, own(*a, **k)))
    assert_agree(logits(fused), logits(unfused))


def test_functions_that_are_patched_later_are_obeyed(monkeypatch):
    fused, unfused = fused_and_not(attn_implementation="eager")
    source = transformers.models.llama.modeling_llama
    own = source.eager_attention_forward

    def attention(module, query, *args, **kwargs):
        module.last_query = query
        return halve(module, args, own(module, query, *args, **kwargs))

    monkeypatch.setattr(source, "eager_attention_forward", attention)
    monkeypatch.setattr(source, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    assert_agree(logits(fused), logits(unfused))
    assert_agree(*(model.model.layers[1].self_attn.last_query for model in (fused, unfused)))


def gradients(model):
    torch.manual_seed(2)
    model.zero_grad()
    model(IDS.to(model.device), labels=IDS.to(model.device), use_cache=False).loss.backward()
    return torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.requires_grad])


@parametrize("device", DEVICES)
@parametrize("kind", ["llama", "gemma3_text", "phi3", "granitemoe"])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_training_with_checkpoints_gives_the_same_gradients(device, kind):
    fused, unfused = (model.train() for model in fused_and_not(kind, device))
    expected = gradients(unfused)
    with Dispatched() as plain:
        assert_agree(gradients(fused), expected)
    fused.gradient_checkpointing_enable()
    with Dispatched() as checkpointed:
        assert_agree(gradients(fused), expected)
    # Each layer is fused when it runs again.
    assert checkpointed.names.count("qkv_linear") == plain.names.count("qkv_linear") + 2


@parametrize("dropout", ["resid_pdrop", "attention_dropout"])
def test_an_active_dropout_is_not_skipped(dropout):
    fused, unfused = fused_and_not("phi3", **{dropout: 0.5})
    assert operators(fused)["residual_linear"] == 4
    assert_agree(gradients(fused.train()), gradients(unfused.train()))


@parametrize("targets", [["q_proj", "v_proj"], ["o_proj", "down_proj"], "all-linear"])
@parametrize("is_fused_first", [True, False])
def test_an_adapter_trains_as_it_does_unfused(targets, is_fused_first):
    def adapted(model):
        torch.manual_seed(1)
        return get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))

    fused, unfused = fused_and_not()
    fused, unfused = adapted(fused if is_fused_first else copy.deepcopy(unfused)), adapted(unfused)
    if not is_fused_first:
        assert set(mq.fuse(fused).left.values()) == {"it is wrapped, as by an adapter"}
    assert_agree(logits(fused), logits(unfused))
    assert_agree(gradients(fused), gradients(unfused))
    assert operators(fused)["gated_linear"] == (0 if targets == "all-linear" else 2)


@parametrize("device", DEVICES)
def test_recording_outputs_works_and_costs_no_fusion(device):
    fused, _ = models = fused_and_not(device=device)
    outputs = []
    for model in models:
        model.set_attn_implementation("eager")
        with torch.no_grad():
            output = model(IDS.to(device), output_hidden_states=True, output_attentions=True)
        outputs.append([*output.hidden_states, *output.attentions])
    assert len(outputs[0]) == 5
    for found, expected in zip(*outputs, strict=True):
        assert_agree(found.cpu(), expected.cpu())
    assert operators(fused)["qkv_linear"] == 2


@parametrize("kind", ["llama", "qwen3"])
def test_autocast_gives_the_unfused_dtype_and_values(kind):
    fused, unfused = fused_and_not(kind)
    exact = logits(unfused)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = logits(fused), logits(unfused)
    assert found.dtype == expected.dtype
    assert relative_error(found, exact) < 1.5 * relative_error(expected, exact)


def test_new_weights_and_settings_take_effect():
    fused, unfused = fused_and_not("granite")
    other = tiny_model("granite", initializer_range=0.2)
    mq.quantize_model(other, "bf16")
    for model in (fused, unfused):
        model.load_state_dict(copy.deepcopy(other.state_dict()), assign=True)
        layer = model.model.layers[0]
        layer.self_attn.q_proj.weight = layer.self_attn.o_proj.packed.clone()
        layer.self_attn.o_proj.bias = nn.Parameter(torch.ones(64))
        layer.input_layernorm.weight = nn.Parameter(torch.linspace(-1, 2, 64))
        layer.input_layernorm.variance_epsilon, layer.residual_multiplier = 0.5, 2.0
        layer.mlp.act_fn = nn.Tanh()
        nn.utils.parametrize.register_parametrization(model.model.norm, "weight", nn.Sigmoid())
    assert_agree(logits(fused), logits(unfused))
    assert operators(fused)["qkv_linear"] == 2


@parametrize("device", DEVICES)
@parametrize("trip", ["deepcopy", "pickle"])
def test_a_copy_is_fused_and_stands_alone(device, trip):
    model, _ = fused_and_not("qwen3")
    stored = pickle.dumps(model)
    assert b"torch_metalq._" not in stored
    twin = (copy.deepcopy(model) if trip == "deepcopy" else pickle.loads(stored)).to(device)
    expected, counts = logits(model.to(device)), operators(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(logits(twin), expected)
    assert operators(twin) == counts


def test_fusing_readies_a_model_that_was_packed_without_transformers_knowing():
    _, model = fused_and_not()
    del model.hf_quantizer
    mq.fuse(model)
    assert type(model.dequantize().lm_head) is nn.Linear


def test_saved_files_are_the_unfused_models(tmp_path):
    tokenizer = mq.load_gguf_tokenizer(fixture("qwen3"))
    files = []
    for i, model in enumerate(fused_and_not("qwen3", vocab_size=len(tokenizer))):
        model.save_pretrained(tmp_path / str(i))
        mq.save_gguf(model, tokenizer, tmp_path / str(i) / "model.gguf")
        files.append({path.name: path.read_bytes() for path in (tmp_path / str(i)).iterdir()})
    assert files[0] == files[1]


def test_a_fused_model_can_be_unpacked_calibrated_and_packed_again():
    tokenizer = mq.load_gguf_tokenizer(fixture("qwen3"))
    fused, unfused = models = fused_and_not(vocab_size=len(tokenizer))
    text = "Light is refracted by a prism. " * 9
    found, expected = (
        mq.calibrate(model.dequantize(), tokenizer, text, window_tokens=16) for model in models
    )
    assert found.keys() == expected.keys()
    assert_agree(torch.cat([*found.values()]), torch.cat([*expected.values()]))
    for model in models:
        mq.quantize_model(model, "bf16")
    assert_agree(logits(fused), logits(unfused))
    assert operators(fused)["residual_linear"] == 4


def test_threads_can_share_a_fused_model():
    model, _ = fused_and_not()
    prompts = [IDS[:, : 1 + i % 7] + i for i in range(16)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda ids: logits(model, ids), prompts))
    assert all(torch.equal(y, logits(model, ids)) for y, ids in zip(found, prompts, strict=True))
