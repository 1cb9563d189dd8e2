"""Ctrl-C while a model changes in place leaves one that runs, and a second call finishes."""

import copy
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_metalq as mq
from tests.support.models import TWIN_IDS, moe_model
from tests.support.references import relative_error

PACKAGE = str(Path(mq.__file__).parent)


def interrupt(action, model, is_moment):
    """Returns whether it landed. `is_moment` is asked before each line of the package."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and is_moment():
            raise KeyboardInterrupt
        return trace

    usual = sys.gettrace()
    sys.settrace(trace)
    try:
        action(model)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(usual)
    return False


def after_change(model, nth):
    """True once the classes, parameters and attributes of its modules have changed so often."""
    modules = list(model.modules())
    states = []

    def is_moment():
        state = [(type(m), len(vars(m)), *map(id, m._parameters.values())) for m in modules]
        if not states or states[-1] != state:
            states.append(state)
        return len(states) > nth

    return is_moment


def pack(model):
    mq.quantize_model(model, "q8_0")


def unpack(model):
    # Nothing is left to do if the last step was the one that had to be finished.
    if getattr(model, "is_quantized", False):
        model.dequantize()


@pytest.mark.parametrize("action", [pack, unpack])
def test_after_every_change_of_state(action):
    start = moe_model("mixtral", num_hidden_layers=1, num_experts_per_tok=4)
    if action is unpack:
        pack(start)
    finished = copy.deepcopy(start)
    action(finished)
    expected = finished(TWIN_IDS).logits
    for nth in count(1):
        model = copy.deepcopy(start)
        if not interrupt(action, model, after_change(model, nth)):
            break
        assert relative_error(model(TWIN_IDS).logits, expected) <= 5e-2
        assert model.lm_head.weight is model.model.embed_tokens.weight
        has_bytes = any(p.dtype == torch.uint8 for p in model.parameters())
        assert hasattr(model, "hf_quantizer") or not has_bytes
        action(model)
        assert list(map(type, model.modules())) == list(map(type, finished.modules()))
        assert vars(model).keys() == vars(finished).keys()
        torch.testing.assert_close(model.state_dict(), finished.state_dict(), rtol=0, atol=0)
    assert nth > 10


def test_dequantising_to_another_dtype_leaves_one_dtype():
    model = moe_model("mixtral", num_hidden_layers=1)
    pack(model)
    with pytest.raises(TypeError, match="int8"):
        model.dequantize(torch.int8)
    assert interrupt(
        lambda m: m.dequantize(torch.bfloat16), model, lambda: type(model.lm_head) is nn.Linear
    )
    assert model(TWIN_IDS).logits.dtype == torch.bfloat16
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16, torch.uint8}
