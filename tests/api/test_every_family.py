"""Each causal family of transformers is replayed with the right logits, or says why it is not.

With TORCH_METALQ_TEST_ALL=1 it takes them all, and `--junitxml` then holds each one's outcome.
"""

import pytest
import torch
import transformers

import torch_metalq as mq
from tests.support.families import (
    FAMILIES,
    VOCABULARY,
    WINDOW,
    tiny_config,
    tiny_family,
    with_telling_weights,
)
from tests.support.models import CACHE, MOE_KINDS, MOE_SIZES
from tests.support.replaying import errors_by_step, packed_model
from tests.support.targets import TEST_ALL

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    # Mamba's own code does this, whether or not it is recorded.
    pytest.mark.filterwarnings("ignore:a packed layer's .weight was used as a tensor"),
]

BOUND = 2e-4
# So hot that the tokens are the seed's, and vary: a run of one token would hide a wrong key.
SAMPLING = {"do_sample": True, "temperature": 1e6, "top_k": 0, "top_p": 1.0}
PLAIN = {"eos_token_id": None, "pad_token_id": 0, "forced_eos_token_id": None, "use_cache": True}
UNLIKE = """afmoe bloom blt cohere2 deepseek_v3 deepseek_v32 falcon_h1 gemma3 gemma3n_text
    gemma4 gemma4_unified glm4 gpt2 gpt_neo granitemoehybrid jetmoe lfm2 llama4_text mamba moshi
    nemotron_h olmo3 opt qwen3_5 qwen3_next recurrent_gemma smollm3 xlstm"""


def by_family(table):
    return {family: reason for reason, families in table.items() for family in families.split()}


# The tables are of this release. Others have other families, and other reasons.
IS_TABLED = transformers.__version__.startswith("5.27.")
# transformers itself cannot generate from these with a prompt of text alone.
NOT_BUILT = by_family(
    {
        "its vision tower needs timm, and gemma3n_text stands for it": "gemma3n",
        "it drafts from another model's cache": "gemma4_assistant gemma4_unified_assistant",
        "it generates several streams of audio codes": "musicgen musicgen_melody",
    }
)
NOT_RECORDED = by_family(
    {
        "its cache has a DynamicCompressedLayer": """axk2 deepseek_v32 dots3_note dots3_note_text
            glm_moe_dsa hy_v4 kolibri1_1 qwen4 qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text
            qwen4_text""",
        "its cache has a DynamicSlidingWindowCompressedLayer": "deepseek_v4",
        "its cache is a MiniMaxCache": "minimax",
        "its cache is a EncoderDecoderCache": "blt",
        "it keeps its state in something other than a Cache": "reformer rwkv xlnet xlstm",
        "it changes its own attributes at each step": "recurrent_gemma",
        "a step takes more than one token of each sequence": "cpmant openai-gpt xlm",
        "a shape in it depends on data": "dbrx xmod",
        "it reads a tensor's value on the host": "jetmoe",
        "it raised ValueError on a fixed cache: `position_ids` are incorrect": "prophetnet",
        # With these two, transformers also says that the model cannot use a static cache.
        "its attention is of a kind that our kernel lacks": """doge inkling2_loop_text
            inkling2_text inkling_text""",
        "it does not use transformers' attention interface": """big_bird git gpt_neo
            megatron-bert mpt mvp rembert roformer trocr""",
    }
)
# Recorded, and held to transformers' cached loop, which does not give their uncached logits.
PART_FROM_UNCACHED = ["moshi", "whisper", "zamba2"]


def prompt(length, padding):
    """Of one sequence for each entry of `padding`."""
    shape, seeded = (len(padding), length), torch.Generator().manual_seed(0)
    mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long()
    ids = torch.randint(3, VOCABULARY, shape, generator=seeded)
    return {"input_ids": ids * mask, "attention_mask": mask}


def generate(model, inputs, count):
    torch.manual_seed(1)
    asked = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": count}
    return model.generate(**inputs | SAMPLING | PLAIN | asked)


def errors_from_usual_loop(model, inputs, output):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_METALQ_RECORD", "0")
        expected = generate(model, inputs, len(output.logits))
    assert torch.equal(output.sequences, expected.sequences)
    found, exact = (torch.stack(result.logits, dim=1) for result in (output, expected))
    return (found - exact).norm(dim=-1) / exact.norm(dim=-1)


def checked(model, inputs, count):
    """The report of a call whose logits are right, and whether an uncached pass showed that."""
    output, report = generate(model, inputs, count), mq.explain(model)
    is_exact = report.recorded and bool(errors_by_step(model, inputs, output).max() <= BOUND)
    # Transformers' own cached loop may part from an uncached pass, and then it has the last word.
    assert is_exact or errors_from_usual_loop(model, inputs, output).max() <= BOUND
    return report, is_exact


def packed_family(family):
    if family in NOT_BUILT:
        pytest.skip(NOT_BUILT[family])
    try:
        model = tiny_family(family)
        generate(model, prompt(4, [2, 0]), 2)
    except Exception as error:
        if IS_TABLED:
            raise
        pytest.skip(f"this release cannot run it with our settings: {error!r}")
    mq.quantize_model(model, "bf16")
    return model


@pytest.mark.parametrize("family", [f for f in FAMILIES if TEST_ALL or f in UNLIKE.split()])
def test_a_family_gives_the_right_logits_at_every_step(family, record_property):
    model = packed_family(family)
    # The window slides off the padding, and wraps.
    report, is_exact = checked(model, prompt(WINDOW - 1, [2, 0]), 2 * WINDOW)
    unpadded, _ = checked(model, prompt(3, [0]), WINDOW + 2)
    if report.recorded:
        # The cache grows at 256 positions for a model's own attention, and at 512 for either.
        report, is_exact = checked(model, prompt(250, [2, 0]), 266)
    record_property("outcome", report.reason or ("leftovers" if report.leftovers else "clean"))
    record_property("reference", "uncached" if is_exact else "usual loop")
    if not IS_TABLED:
        return
    if family in NOT_RECORDED:
        assert NOT_RECORDED[family] in str(report.reason)
    else:
        assert report.recorded, report.reason
        assert is_exact == (family not in PART_FROM_UNCACHED)
        assert unpadded.recorded, unpadded.reason


@pytest.mark.parametrize("family", ["jamba", "recurrent_gemma"])
def test_a_prompt_stays_whole_where_recurrent_layers_would_start_afresh(family):
    model, inputs = packed_family(family), prompt(70, [0])
    checked(model, prompt(24, [2, 0]), 2)
    prefixes, expected = mq.PrefixCache(model), generate(model, inputs, 1).logits
    for _ in range(2):
        torch.testing.assert_close(generate(prefixes, inputs, 1).logits, expected)


@pytest.mark.skipif(not IS_TABLED, reason="the tables are of another release")
def test_the_tables_name_only_families():
    named = {*UNLIKE.split(), *NOT_BUILT, *NOT_RECORDED, *PART_FROM_UNCACHED}
    assert named <= set(FAMILIES)


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_a_window_that_the_cache_has_and_the_mask_lacks(kind):
    """A stray entry in a config makes transformers' cache forget keys, whatever the model."""
    settings = MOE_SIZES | MOE_KINDS[kind] if kind in MOE_KINDS else {}
    model, inputs = packed_model(kind, sliding_window=WINDOW, **settings), prompt(9, [2, 0])
    output, report = generate(model, inputs, 8), mq.explain(model)
    assert errors_by_step(model, inputs, output).max() > 0.01
    assert errors_from_usual_loop(model, inputs, output).max() <= BOUND
    refusal = "its attention reads slots that its mask should hide"
    assert report.reason == (None if kind == "llama" else refusal)


@pytest.mark.parametrize("family", ["falcon_h1", "zaya"])
def test_a_static_layer_that_holds_both_keys_and_a_recurrent_state(family):
    model, inputs = packed_family(family), prompt(4, [2, 0])
    output = generate(model, inputs | {CACHE: transformers.StaticCache(model.config, 20)}, 10)
    assert mq.explain(model).recorded, mq.explain(model).reason
    assert errors_by_step(model, inputs, output).max() <= BOUND


def test_a_model_that_ignores_padding_is_replayed_so(monkeypatch):
    model, inputs = packed_model(), prompt(6, [3, 0, 0])
    forward = type(model.model).forward
    monkeypatch.setattr(
        type(model.model), "forward", lambda *a, **k: forward(*a, **k | {"attention_mask": None})
    )
    assert checked(model, inputs, 6)[0].recorded


@pytest.mark.parametrize("has_image", [False, True])
def test_tensors_that_only_a_prompt_needs_do_not_keep_a_step_eager(has_image):
    """A multimodal processor gives these, and `generate` passes them to every step."""
    config, inputs = tiny_config("qwen3_5"), prompt(8, [2, 0])
    config.vision_config.out_hidden_size, config.image_token_id = 64, VOCABULARY - 1
    model = with_telling_weights(transformers.AutoModelForImageTextToText.from_config(config))
    mq.quantize_model(model, "bf16")
    is_image = torch.zeros_like(inputs["input_ids"])
    inputs["input_ids"].clamp_(max=VOCABULARY - 2)
    if has_image:
        is_image[1, 2:6], inputs["input_ids"][1, 2:6] = 1, config.image_token_id
        inputs["pixel_values"] = torch.randn(16, 3 * 2 * 16 * 16)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    inputs["mm_token_type_ids"] = is_image
    output, report = generate(model, inputs, 8), mq.explain(model)
    assert report.recorded, report.reason
    assert errors_from_usual_loop(model, inputs, output).max() <= BOUND


def test_a_tensor_that_each_step_reads_does():
    model, inputs = packed_family("bert"), prompt(6, [2, 0])
    report, _ = checked(model, inputs | {"token_type_ids": inputs["attention_mask"]}, 6)
    assert report.reason == "each step is given token_type_ids"
