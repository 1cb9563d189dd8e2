"""Small fused models to generate with, and the cases that the lean loop must pass at any pace."""

from functools import cache

import pytest
import torch
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import Cache, StaticLayer

import torch_metalq as mq
from tests.support.models import CACHE, fill_repeatably, tiny_model

LEAN = {"custom_generate": mq.lean_generate}
STATIC = {"cache_implementation": "static"}
EAGER_STATIC = {**STATIC, "disable_compile": True}
KINDS = {
    "llama": {},
    "granitemoe": {"num_local_experts": 4},
    "gemma3_text": {"sliding_window": 4},
    # It prepares its own inputs.
    "phi3": {"pad_token_id": 0},
}


@cache
def shared_model(kind, layers=2):
    settings = {"tie_word_embeddings": False, "eos_token_id": None, **KINDS[kind]}
    model = fill_repeatably(tiny_model(kind, num_hidden_layers=layers, **settings))
    mq.quantize_model(model, "q8_0")
    mq.fuse(model)
    model.generation_config.pad_token_id = 0
    return model


def prompts(length=7, batch=2, padding=3, device="cpu"):
    ids = torch.randint(3, 160, (batch, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    ids[0, :padding] = mask[0, :padding] = 0
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device), "max_new_tokens": 12}


def generate(model, *settings, **more):
    torch.manual_seed(1)
    return model.generate(**{k: v for part in (*settings, more) for k, v in part.items()})


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, ids):
        self.calls.append(ids.tolist())

    def end(self):
        self.calls.append("end")


class HalvedLayer(StaticLayer):
    """Holds something other than the keys, as a quantised layer does."""

    def update(self, keys, values, *args, **kwargs):
        keys, values = super().update(keys / 2, values, *args, **kwargs)
        return keys * 2, values


class PaceCases:
    """What a caller can see of the loop, whether or not it runs ahead of the device."""

    @pytest.mark.parametrize("storage", [{}, EAGER_STATIC], ids=["growing", "static"])
    def test_rows_end_apart_and_everything_is_reported_alike(self, storage):
        model, inputs = shared_model("llama"), prompts()
        free = generate(model, inputs)
        ends = {"eos_token_id": [int(free[0, 9]), int(free[1, 13])]}
        asked = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
        streams = Recorder(), Recorder()
        theirs = generate(model, inputs, ends, asked, streamer=streams[0], suppress_tokens=[1])
        ours = generate(
            model, inputs, ends, asked, storage, LEAN, streamer=streams[1], suppress_tokens=[1]
        )
        assert theirs.sequences.shape[1] < free.shape[1]
        assert (theirs.sequences[:, -1] == 0).any()
        assert torch.equal(ours.sequences, theirs.sequences)
        assert streams[1].calls == streams[0].calls
        for name in ("scores", "logits"):
            torch.testing.assert_close(ours[name], theirs[name], atol=0.1, rtol=0)
        assert ours[CACHE].get_seq_length() == theirs[CACHE].get_seq_length()

    def test_processors_and_criteria_see_what_they_would_in_transformers_loop(self):
        def run(*settings):
            seen = []

            def processor(ids, scores):
                seen.append(("processor", ids.tolist()))
                return scores.roll(1, -1)

            def criterion(ids, scores, **_):
                seen.append(("criterion", ids.tolist()))
                return torch.full((len(ids),), ids.shape[1] == 11)

            hooks = {"logits_processor": [processor], "stopping_criteria": [criterion]}
            ids = generate(shared_model("llama"), prompts(), hooks, *settings, do_sample=True)
            return ids.tolist(), seen, torch.rand(1).item()

        assert run(LEAN) == run()

    @pytest.mark.parametrize(
        "make",
        [
            lambda config: DynamicCache(config=config),
            lambda config: StaticCache(config=config, max_cache_len=40),
            lambda config: Cache(layers=[HalvedLayer(40), HalvedLayer(40)]),
        ],
        ids=["growing", "static", "custom"],
    )
    @pytest.mark.parametrize("only_new", [False, True])
    def test_a_cache_that_is_passed_in_carries_a_conversation_on(self, make, only_new):
        model, inputs = shared_model("llama"), prompts(batch=1, padding=0)
        own = {CACHE: make(model.config), "disable_compile": True}
        end = int(generate(model, inputs)[0, 11])
        first = generate(model, inputs, own, LEAN, eos_token_id=end)
        held = first.shape[1] - 1
        assert own[CACHE].get_seq_length() == held
        ids = torch.cat([first, inputs["input_ids"]], 1)
        turn = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 8}
        second = generate(model, turn, own, LEAN, input_ids=ids[:, held:] if only_new else ids)
        assert torch.equal(second[:, -8:], generate(model, turn)[:, -8:])
