"""Real models against themselves in float32."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_metalq as mq
from tests.support.models import GRANITE, SMOLLM2
from tests.support.texts import opticks_body

pytestmark = pytest.mark.slow

WINDOWS, WINDOW_TOKENS = 2, 512
# Tensor bytes and mean KL on these windows, of llama-quantize's files with no imatrix.
LLAMA_CPP_Q4_K_M = {SMOLLM2: (103_668_480, 0.0557), GRANITE: (820_107_736, 0.0798)}


def assert_all_but_routers_are_packed(report):
    assert all((layer.format is None) == layer.name.endswith("router") for layer in report.layers)


def test_granite_in_q4_0_takes_under_800_megabytes():
    model = AutoModelForCausalLM.from_pretrained(GRANITE)
    assert_all_but_routers_are_packed(mq.quantize_model(model, "q4_0"))
    size = sum(parameter.nbytes for parameter in model.float().parameters())
    print(f"parameters: {size / 1e6:.1f} MB")
    assert size < 800e6


class Original:
    """A float32 model, and what it predicts for the Opticks."""

    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        ids = self.tokenizer(opticks_body(), return_tensors="pt").input_ids
        self.windows = ids[0, : WINDOWS * WINDOW_TOKENS].view(WINDOWS, WINDOW_TOKENS)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.exact = self.predictions(self.model)

    @torch.no_grad()
    def predictions(self, model):
        return model(self.windows).logits.flatten(0, 1).log_softmax(-1)

    def size_and_divergence(self, format, importance=None):
        model = copy.deepcopy(
            self.model, {id(weight): weight for weight in self.model.parameters()}
        )
        report = mq.quantize_model(model, format, importance=importance)
        assert_all_but_routers_are_packed(report)
        packed = self.predictions(model)
        divergence = F.kl_div(packed, self.exact, log_target=True, reduction="batchmean").item()
        print(f"{format}: {report.bytes_after} bytes, mean KL from float32 {divergence:.4f}")
        return report.bytes_after, divergence


# One test for each model, so that it is loaded once however the tests are shared among workers.
@pytest.mark.parametrize("name", [SMOLLM2, GRANITE])
def test_q8_0_stays_close_to_float32_and_q4_k_m_is_as_good_as_llama_cpps(name):
    original = Original(name)
    assert 0 < original.size_and_divergence("q8_0")[1] <= 0.006

    their_size, their_divergence = LLAMA_CPP_Q4_K_M[name]
    size, divergence = original.size_and_divergence("q4_k_m")
    assert size <= 1.02 * their_size
    assert divergence <= their_divergence

    # Calibrating granite would take another minute.
    if name == SMOLLM2:
        python_manual = topics["execmodel"] + topics["types"]
        importance = mq.calibrate(original.model, original.tokenizer, python_manual, windows=4)
        assert original.size_and_divergence("q4_k_m", importance)[1] < divergence
