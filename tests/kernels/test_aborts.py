"""Metal aborts a command buffer: the caller hears of it, and can then go on."""

import itertools

import pytest
import torch

import torch_metalq as mq
from tests.doubles.fake_mps import OUT_OF_MEMORY, TIMEOUT, aborting, counters
from tests.support.models import tiny_model
from tests.support.references import exact_linear, random_weight, relative_error
from tests.support.targets import parametrize
from torch_metalq._device import device_for, present_device
from torch_metalq._device.program import Call

pytestmark = pytest.mark.fake_mps
linear = torch.ops.metalq.linear


@pytest.fixture
def product():
    """Arguments whose kernel has passed its self-test, and their exact result."""
    x, packed = torch.randn(1, 64), random_weight(40, 64, "q4_0")
    arguments = x.to("mps"), packed.to("mps"), "q4_0"
    linear(*arguments).cpu()
    return arguments, exact_linear(x, packed, "q4_0")


@pytest.mark.parametrize(
    ("error", "kind", "cause"),
    [
        (OUT_OF_MEMORY, torch.OutOfMemoryError, "Insufficient Memory.*smaller model"),
        (TIMEOUT, torch.AcceleratorError, "GPU Timeout Error"),
    ],
    ids=["memory", "watchdog"],
)
def test_the_next_launch_raises_metals_cause_and_the_one_after_works(product, error, kind, cause):
    arguments, exact = product
    with aborting(error):
        assert linear(*arguments).cpu().isnan().all()
    with pytest.raises(kind, match=f"Metal aborted.*{cause}"):
        linear(*arguments)
    assert relative_error(linear(*arguments), exact) <= 1e-5


def test_a_program_that_loses_several_buffers_raises_once(product):
    arguments, exact = product
    device, y = device_for(present_device("mps")), torch.empty(1, 40, device="mps")
    call = Call(linear.default, (*arguments, None), (y,))
    program = device.program([device.instruction(call)] * 100)
    torch.ops._metalq_bridge.set_commit_interval(32)
    before = counters()
    with aborting(after=1, count=3):
        program()
        y.cpu()
    assert ((counters() - before).aborts, (counters() - before).handlers) == (3, 4)
    with pytest.raises(torch.AcceleratorError, match="GPU Timeout"):
        program()
    program()
    device.synchronize()
    assert relative_error(y, exact) <= 1e-5


def test_aborted_work_is_given_no_time(product):
    with aborting(), pytest.raises(torch.AcceleratorError, match="GPU Timeout"):
        device_for(present_device("mps")).seconds(lambda: linear(*product[0]))


class Streamer(list):
    def put(self, tokens):
        self.extend(tokens.flatten().tolist())

    def end(self):
        pass


def small_model():
    model = tiny_model("llama", num_hidden_layers=1, initializer_range=0.3)
    mq.quantize_model(model, "q4_0")
    return model.to("mps")


@parametrize("is_replayed", [True, False])
def test_generate_returns_no_token_of_any_aborted_buffer(is_replayed, monkeypatch):
    monkeypatch.setenv("TORCH_METALQ_RECORD", str(int(is_replayed)))
    model, prompt = small_model(), torch.tensor([[3, 4]], device="mps")

    def generate(streamer=None):
        return model.generate(prompt, max_new_tokens=3, do_sample=False, streamer=streamer).tolist()

    (expected,) = generate()
    assert mq.explain(model).recorded == is_replayed
    for spared in itertools.count():
        before, streamer = counters(), Streamer()
        try:
            with aborting(after=spared):
                found = generate(streamer)
        except torch.AcceleratorError:
            assert not is_replayed or streamer == expected[: len(streamer)]
        else:
            break
    assert spared > 3
    assert ((counters() - before).aborts, found) == (0, [expected])


def test_an_abort_while_recording_does_not_make_the_model_eager(monkeypatch):
    from torch_metalq._hf.generation import trial

    model, prompt, replayed = small_model(), torch.tensor([[3, 4]], device="mps"), trial._replayed

    def aborted(*arguments):
        with aborting(count=1000):
            return replayed(*arguments).clone()

    with monkeypatch.context() as patch:
        patch.setattr(trial, "_replayed", aborted)
        with pytest.raises(torch.AcceleratorError, match="GPU Timeout"):
            model.generate(prompt, max_new_tokens=3, do_sample=False)
    model.generate(prompt, max_new_tokens=3, do_sample=False)
    assert mq.explain(model).recorded
