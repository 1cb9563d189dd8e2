"""Layers of a family's own classes are packed if they do what the plain ones do."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torch_metalq as mq
from tests.support.families import tiny_family
from tests.support.models import TWIN_IDS, assert_matches_twin, formats_of
from tests.support.references import relative_error
from tests.support.targets import parametrize

pytestmark = pytest.mark.filterwarnings("error:a packed layer's .weight was used as a tensor")

# Each has one matrix in a subclass of nn.Linear or nn.Embedding.
SUBCLASSED = {
    "gemma3n_text": "model.embed_tokens_per_layer",
    "gemma4_text": "model.embed_tokens_per_layer",
    "falcon": "transformer.h.0.mlp.dense_h_to_4h",
    "dory": "lm_head",
}


def family_and_name(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the family")
    return tiny_family(family), SUBCLASSED[family]


def logits(model):
    with torch.no_grad():
        return model(TWIN_IDS).logits


@parametrize("family", SUBCLASSED)
def test_a_familys_own_layers_are_packed_saved_and_restored(family, tmp_path):
    original, name = family_and_name(family)
    model = copy.deepcopy(original)
    assert formats_of(mq.quantize_model(model, "bf16"))[name] == "bf16"
    assert_matches_twin(model, original)

    expected = logits(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(original).from_pretrained(tmp_path)), expected)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), expected)
    assert type(model.dequantize().get_submodule(name)) is type(original.get_submodule(name))


@parametrize("family", SUBCLASSED)
def test_a_folder_in_which_such_a_layer_is_float_still_opens_whole(family, tmp_path):
    """As earlier releases saved it, whose configs name nothing in `skip`."""
    model, name = family_and_name(family)
    mq.quantize_model(model, "q8_0", skip=name)
    model.save_pretrained(tmp_path)
    again, notes = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert again.config.quantization_config.skip == []
    assert not any(notes.values())
    assert torch.equal(again.get_submodule(name).weight, model.get_submodule(name).weight)
    assert torch.equal(logits(again), logits(model))


class Gained(nn.Linear):
    def forward(self, x):
        return 2 * F.linear(x, self.weight, self.bias)


class Shifted(nn.Embedding):
    def forward(self, ids):
        return F.embedding(ids, self.weight) + 1


class Clipped(nn.Linear):
    def forward(self, x):
        return (x @ self.weight.T).clamp(max=1e6)


class Doubled(nn.Linear):
    def forward(self, x):
        return (x + x) @ self.weight.T


class NoisyInTraining(nn.Linear):
    def forward(self, x):
        return F.linear(x, F.dropout(self.weight)) if self.training else super().forward(x)


class Positions(nn.Embedding):
    def forward(self, ids):
        return super().forward(torch.arange(ids.shape[1], device=ids.device))


class Normalised(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) / self.weight.norm()


def test_a_subclass_is_judged_by_what_it_does_with_its_weight():
    kinds = (Gained, Shifted, Clipped, Doubled, NoisyInTraining, Positions, Normalised)
    original = nn.ModuleDict({kind.__name__: kind(32, 32) for kind in kinds}).eval()
    model, calls = copy.deepcopy(original), []
    model["Gained"].register_forward_hook(lambda *_: calls.append(1))
    formats = formats_of(mq.quantize_model(model, "q8_0"))
    assert {name for name, format in formats.items() if format} == {"Gained", "Shifted"}
    assert not calls
    for name, x in (("Gained", torch.randn(3, 32)), ("Shifted", TWIN_IDS % 32)):
        assert relative_error(model[name](x), original[name](x)) < 2e-2


def test_one_row_of_a_table_is_read_without_decoding_the_rest():
    table = mq.QuantEmbedding.from_float(nn.Embedding(9, 64), "q4_0")
    assert torch.equal(table.weight[-2, :], table(torch.tensor(7)))
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        table.weight[3].zero_()
    with pytest.raises(IndexError):
        table.weight[9]
