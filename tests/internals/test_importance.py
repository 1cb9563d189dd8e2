"""The windows that calibration reads, and how it shares importance among experts."""

import copy

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import torch_metalq as mq
from tests.support.calibrating import calibrate, windows_of
from tests.support.models import moe_model, real_tokenizer
from torch_metalq._quantize.calibration import expert_means, token_windows


class ExpertInputs(TorchFunctionMode):
    """What the model's own eager code multiplies by each expert of one parameter."""

    def __init__(self, parameter):
        super().__init__()
        self.parameter, self.rows = parameter, [[] for _ in parameter]

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("linear", "matmul", "bmm"):
            x, weight = args[:2]
            if weight is self.parameter:
                for rows, part in zip(self.rows, x, strict=True):
                    rows.append(part[part.any(-1)])
            else:
                for rows, expert in zip(self.rows, self.parameter, strict=True):
                    rows += [x] if expert.data_ptr() == weight.data_ptr() else []
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4_text"])
@torch.no_grad()
def test_each_expert_gets_the_importance_of_its_own_tokens(kind):
    model = moe_model(kind, num_hidden_layers=1)
    importance = calibrate(model)
    model.config._experts_implementation = "eager"
    names = [name for name in importance if ".experts." in name]
    assert len(names) == 2
    for name in names:
        with ExpertInputs(model.get_parameter(name)) as seen:
            model(windows_of(model))
        inputs = [torch.cat(rows) for rows in seen.rows]
        sums = torch.stack([x.square().sum(0) for x in inputs])
        counts = torch.tensor([len(x) for x in inputs])
        torch.testing.assert_close(importance[name], expert_means(sums, counts, "gate_up" in name))

    plain = copy.deepcopy(model)
    mq.quantize_model(plain, "q4_0")
    mq.quantize_model(model, "q4_0", importance=importance)
    assert not any(torch.equal(model.state_dict()[n], plain.state_dict()[n]) for n in names)


def test_an_expert_leans_on_the_others_until_it_has_tokens_of_its_own():
    own = torch.tensor([[9.0, 1.0], [0.0, 5.0], [0.0, 0.0]])
    counts = torch.tensor([10_000.0, 1.0, 0.0])
    often, once, never = expert_means(own * counts[:, None], counts, shares_input=True)
    torch.testing.assert_close(often, own[0], rtol=1e-3, atol=0)
    torch.testing.assert_close(never, own[0], rtol=1e-3, atol=0)
    assert 7 < once[0] < 9
    never = expert_means(own * counts[:, None], counts, shares_input=False)[2]
    torch.testing.assert_close(never, torch.tensor([5.0, 5.0]), rtol=1e-3, atol=0)


def test_windows_hold_the_whole_texts_tokens_and_the_models_first_token():
    text, model = ("-" * 200 + " internationalisation ") * 500, nn.Identity()
    ids = real_tokenizer().encode(text)
    assert token_windows(model, real_tokenizer(), text, 3, 50).flatten().tolist() == ids[:150]
    assert len(token_windows(model, real_tokenizer(), text, 10**6, 50)) == len(ids) // 50
    opening = real_tokenizer(add_bos_token=True)
    second = token_windows(model, opening, text, 2, 50)[1]
    assert second.tolist() == [opening.bos_token_id, *ids[49:98]]
