"""Gemma 4's recorded step is a few of our launches a layer, in each of its variants."""

import pytest
import torch

import torch_metalq as mq
from tests.support.gemma4 import GEMMA4_VARIANTS, packed_gemma4
from tests.support.generating import prompts
from tests.support.replaying import check_replays, errors_by_step
from tests.support.targets import DEVICES, parametrize

pytestmark = pytest.mark.filterwarnings("error:a packed layer's .weight was used as a tensor")


@parametrize("is_multimodal", [False, True])
@parametrize("variant", GEMMA4_VARIANTS)
def test_it_leaves_no_aten_operator(variant, is_multimodal):
    model = packed_gemma4(variant, is_multimodal=is_multimodal)
    for inputs in (prompts(), prompts(1, batch=1, padding=0)):
        check_replays(model, inputs)
        assert mq.explain(model).leftovers == ()


def test_heads_of_the_real_sizes_as_the_cache_grows():
    model = packed_gemma4("e2b", head_dim=256, global_head_dim=512)
    # Scores are not scaled down, so at this width they would pick one key alone.
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.data /= 16
    check_replays(model, prompts(250), max_new_tokens=270)
    assert mq.explain(model).leftovers == ()


@parametrize("device", [device for device in DEVICES if device != "cpu"])
@parametrize("variant", ["e2b", "26b-a4b"])
def test_it_replays_as_shaders(variant, device):
    model, asked = packed_gemma4(variant), {"output_logits": True, "return_dict_in_generate": True}
    output = model.to(device).generate(**prompts(2, padding=1, device=device) | asked)
    assert (mq.explain(model).recorded, mq.explain(model).leftovers) == (True, ())
    assert errors_by_step(model.cpu(), prompts(2, padding=1), output).max() <= 2e-4


@pytest.mark.parametrize(("variant", "each"), [("e2b", 10), ("31b", 7), ("26b-a4b", 10)])
def test_a_layer_takes_few_calls(variant, each):
    counts = []
    for layers in (4, 6):
        model = packed_gemma4(variant, layers).to(torch.bfloat16)
        model.generate(**prompts(2, batch=1, padding=0))
        counts.append(mq.explain(model).launches)
    assert counts[1] - counts[0] == 2 * each
