"""The lean loop against transformers' own, and what each of them compiles."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
from transformers import CompileConfig, StaticCache

from tests.support.generating import (
    EAGER_STATIC,
    KINDS,
    LEAN,
    STATIC,
    PaceCases,
    generate,
    prompts,
    shared_model,
)
from tests.support.models import CACHE
from tests.support.targets import DEVICES


def fused(kind="llama"):
    """Its own, and shallow, to compile."""
    return copy.deepcopy(shared_model(kind, 1))


class Graphs:
    """A backend that only counts."""

    def __init__(self):
        self.count = 0

        def backend(graph, _):
            self.count += 1
            return graph.forward

        self.config = CompileConfig(backend=backend, mode=None, fullgraph=True)
        self.config._compile_all_devices = True


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("storage", [{}, EAGER_STATIC], ids=["growing", "static"])
@pytest.mark.parametrize(
    "choice",
    [{}, {"do_sample": True, "temperature": 3.0, "top_p": 0.9, "repetition_penalty": 1.3}],
    ids=["greedy", "sampled"],
)
def test_the_tokens_are_those_of_transformers_loop(kind, storage, choice):
    model = shared_model(kind)
    for inputs in (prompts(), prompts(1, batch=1, padding=0)):
        expected = generate(model, inputs, choice)
        assert len(set(expected[-1, -12:].tolist())) > 1
        assert torch.equal(generate(model, inputs, choice, storage, LEAN), expected)
    assert model.config._attn_implementation == "sdpa"


class TestInStep(PaceCases):
    """As the loop runs on the CPU."""


@pytest.mark.parametrize("device", [device for device in DEVICES if device != "cpu"])
@pytest.mark.parametrize("storage", [{}, EAGER_STATIC], ids=["growing", "static"])
def test_on_a_gpu_too(device, storage):
    model, inputs = fused().to(device), prompts(device=device)
    for choice in ({"do_sample": False}, {"do_sample": True}):
        lean, own = (generate(model, inputs, storage, choice, loop).cpu() for loop in (LEAN, {}))
        assert torch.equal(lean, own)


def test_models_and_inputs_of_other_kinds():
    sizes = {"vocab_size": 160, "hidden_size": 32, "num_hidden_layers": 1, "eos_token_id": None}
    mamba = transformers.MambaForCausalLM(transformers.MambaConfig(**sizes)).eval()
    llama, inputs = shared_model("llama"), prompts()
    embedded = {"input_ids": None, "inputs_embeds": llama.model.embed_tokens(inputs["input_ids"])}
    for model, settings in (
        (mamba, {"do_sample": True}),
        (llama, embedded),
        (llama, embedded | EAGER_STATIC),
        (llama, {"use_cache": False}),
        (llama, {"do_sample": True, "num_return_sequences": 2}),
        (llama, {"prefill_chunk_size": 3}),
        (llama, {"max_new_tokens": 1}),
    ):
        expected = generate(model, inputs, settings)
        assert torch.equal(generate(model, inputs, settings, LEAN), expected), settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 2}, "does not support beam search"),
        ({"prompt_lookup_num_tokens": 2}, "does not support assisted generation"),
        ({"assistant_model": "llama"}, "does not support assisted generation"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({CACHE: 10}, "the cache holds 10 tokens, but this call may need 18"),
    ],
)
def test_what_it_does_not_do_is_refused(settings, message):
    model = shared_model("llama")
    makers = {"assistant_model": shared_model, CACHE: lambda size: StaticCache(model.config, size)}
    settings = {k: makers[k](v) if k in makers else v for k, v in settings.items()}
    with pytest.raises(ValueError, match=message):
        generate(model, prompts(batch=1), settings, LEAN)


def test_a_cache_that_was_not_reset_is_refused():
    model = shared_model("llama")
    own = {CACHE: StaticCache(model.config, 40), "disable_compile": True}
    generate(model, prompts(), own, LEAN)
    with pytest.raises(ValueError, match="already holds 18 tokens"):
        generate(model, prompts(), own, LEAN)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "granitemoe"])
def test_transformers_loop_compiles_one_graph(kind):
    model, graphs = fused(kind), Graphs()
    for inputs in (prompts(9), prompts(5)):
        compiled = generate(model, inputs, STATIC, compile_config=graphs.config)
        assert torch.equal(compiled, generate(model, inputs))
    assert graphs.count == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["granitemoe", "gemma3_text"])
def test_the_lean_loop_compiles_one_graph_for_every_length(kind):
    model, graphs = fused(kind), Graphs()
    for inputs in (prompts(1, padding=0), prompts(27), prompts(60), prompts(9, padding=0)):
        compiled = generate(model, inputs, STATIC, LEAN, compile_config=graphs.config)
        assert torch.equal(compiled, generate(model, inputs))
    assert graphs.count == 1


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [48, 45])
def test_a_compiled_step_fills_a_cache_to_its_end(capacity):
    model, graphs = fused(), Graphs()
    inputs = prompts() | {"max_new_tokens": capacity - 6}
    own = {CACHE: StaticCache(model.config, capacity), "compile_config": graphs.config}
    assert torch.equal(generate(model, inputs, own, LEAN), generate(model, inputs))
    assert (own[CACHE].get_seq_length(), graphs.count) == (capacity, 1)


@pytest.mark.slow
def test_a_kept_step_notices_a_change_and_does_not_keep_the_model_alive():
    model, graphs = fused(), Graphs()
    compiled = {**STATIC, **LEAN, "compile_config": graphs.config}
    before = generate(model, prompts(), compiled)
    model.lm_head = copy.deepcopy(model.lm_head)
    model.lm_head.bias = torch.nn.Parameter(30 * torch.randn(160))
    after = generate(model, prompts(), compiled)
    assert torch.equal(after, generate(model, prompts()))
    assert not torch.equal(after, before)
    assert graphs.count == 2
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.slow
def test_a_hook_runs_in_every_compiled_step():
    model, graphs, seen, steps = fused(), Graphs(), {"calls": 0}, []
    model.lm_head.register_forward_hook(lambda *_: seen.update(calls=1))

    def reader(ids, scores):
        assert seen.pop("calls") == 1
        seen["calls"] = 0
        steps.append(ids.shape[1])
        return scores

    generate(
        model, prompts(), STATIC, LEAN, logits_processor=[reader], compile_config=graphs.config
    )
    assert (len(steps), graphs.count) == (12, 1)


@pytest.mark.slow
def test_a_failed_compile_says_what_to_do():
    def backend(*_):
        raise NotImplementedError("no such kernel")

    model, config = fused(), CompileConfig(backend=backend, mode=None)
    with pytest.raises(RuntimeError, match=r"(?s)failed .* on cpu: .*no such kernel.*disable_comp"):
        generate(model, prompts(), STATIC, LEAN, compile_config=config)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("kind", ["llama", "granitemoe"])
@pytest.mark.parametrize("loop", [{}, LEAN], ids=["transformers", "lean"])
def test_a_step_that_is_compiled_on_request_replays_as_a_cuda_graph(kind, loop, monkeypatch):
    model, inputs = fused(kind).cuda(), prompts(device="cuda")
    expected, compiled = generate(model, inputs), {**STATIC, "compile_config": CompileConfig()}
    generate(model, inputs, compiled, loop)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    assert torch.equal(generate(model, inputs, compiled, loop), expected)
    # The first token comes with the prefill. A new cache may take two steps to record.
    assert len(replays) >= inputs["max_new_tokens"] - (1 if loop else 3)
