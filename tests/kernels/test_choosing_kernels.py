"""Choosing a token gives what `torch.argmax`, or transformers' warpers and `multinomial`, give."""

import pytest
import torch
from torch import inf, nan
from torch.overrides import TorchFunctionMode
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.doubles.cpu_driver import on_every_target
from tests.doubles.cpu_driver.client import Driver
from tests.support.targets import DEVICES, DTYPES, TARGETS, call_on, parametrize
from torch_metalq._ops.choosing import LARGEST_VOCABULARY, Choose, Sampling, choose

UNFILTERED = Sampling()
SETTINGS = [
    UNFILTERED,
    Sampling(0.7, top_k=1),
    Sampling(0.7, top_k=5),
    Sampling(top_k=700),
    Sampling(0.6, top_k=20, top_p=0.95),
    Sampling(1.3, top_k=900, top_p=0.5),
    Sampling(top_k=10**12, top_p=0.9),
    Sampling(2.0, top_p=0.1),
    Sampling(top_p=0.0),
    Sampling(1.5, min_p=0.1),
    Sampling(min_p=1.0),
    Sampling(0.8, 50, 0.9, 0.2),
]


def run(target, logits, noise=None, sampling=UNFILTERED, ends=None, padding=-1, ended=0):
    """The tokens, and which sequences have ended."""
    chosen = torch.full((2, len(logits)), -99)
    chosen[1] = torch.tensor(ended)
    arguments = (logits, chosen, ends, padding, noise, sampling)
    if isinstance(target, Driver):
        target.choose(*arguments)
        return chosen.tolist()
    call = call_on(target.device, "_choose", *arguments)
    assert target.backend().run(call).shape == (0,)
    return call.chosen.tolist()


class StableSort(TorchFunctionMode):
    """Top-p cuts a tie where the sort left it, which on a CPU depends on the instruction set."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}), **({"stable": True} if func is torch.sort else {}))


def probabilities(logits, sampling):
    temperature, top_k, top_p, min_p = sampling
    warpers = LogitsProcessorList([TemperatureLogitsWarper(temperature)])
    warpers += [TopKLogitsWarper(top_k)] if top_k else []
    warpers += [TopPLogitsWarper(top_p)] if top_p < 1 else []
    warpers += [MinPLogitsWarper(min_p)] if min_p else []
    with StableSort():
        return warpers(None, logits).softmax(-1)


def varied_logits(vocabulary, dtype):
    """The rows are flat, peaked, of few values, highest at low tokens, and mostly masked."""
    logits = torch.randn(5, vocabulary) * torch.tensor([0.3, 4, 1, 1, 2])[:, None]
    logits[2] = logits[2].round()
    logits[3] -= torch.arange(vocabulary).log1p()
    logits[4, :-1][torch.rand(vocabulary - 1) < 0.99] = -inf
    return logits.to(dtype)


def unaligned(logits):
    """The same values, among higher ones that must not be read."""
    view = logits.new_full((len(logits), logits.shape[1] + 4), 99)[:, 1:-3]
    return view.copy_(logits)


def assert_draws_as_transformers(target, logits, sampling, seed):
    exact = probabilities(logits.float(), sampling)
    expected = torch.multinomial(exact, 1, generator=torch.Generator().manual_seed(seed))
    noise = torch.empty(logits.shape).exponential_(generator=torch.Generator().manual_seed(seed))
    assert run(target, logits, noise, sampling) == [expected[:, 0].tolist(), [0] * len(logits)]


@parametrize("target", TARGETS)
@parametrize("dtype", DTYPES)
def test_greedy_takes_the_first_of_the_highest(target, dtype):
    for vocabulary in (1, 31, 2048, 4500):
        logits = unaligned(varied_logits(vocabulary, dtype))
        logits[0, -1] = 50
        assert run(target, logits) == [logits.argmax(-1).tolist(), [0] * 5]


@parametrize("target", TARGETS)
def test_greedy_orders_special_values_as_torch_does(target):
    logits = torch.full((6, 2500), -1.0)
    logits[0] = -inf
    logits[1, [3, 2300, 2400]] = torch.tensor([inf, nan, nan])
    logits[2, [70, 80]] = torch.tensor([-nan, nan])
    logits[3, [300, 2499]] = inf
    logits[4, [5, 2200]] = torch.tensor([-0.0, 0.0])
    assert run(target, logits) == [logits.argmax(-1).tolist(), [0] * 6]


@parametrize("target", TARGETS)
@parametrize("sampling", SETTINGS)
def test_a_seed_gives_the_tokens_of_transformers(target, sampling):
    for seed in range(1 if target.is_rationed else 20):
        logits = unaligned(varied_logits(2900, torch.bfloat16))
        assert_draws_as_transformers(target, logits, sampling, seed)


@parametrize("target", TARGETS)
@parametrize("dtype", DTYPES)
def test_sampling_from_few_tokens(target, dtype):
    for vocabulary in (1, 2, 129):
        logits = varied_logits(vocabulary, dtype)
        assert_draws_as_transformers(target, logits, Sampling(0.9, 3, 0.8), vocabulary)


@parametrize("target", TARGETS)
@parametrize("sampling", [Sampling(0.7, 50, 0.9), Sampling(top_p=0.3)])
def test_a_vocabulary_of_real_size(target, sampling):
    logits = varied_logits(50_257, torch.float32)[: 1 if target.is_rationed else 5]
    assert_draws_as_transformers(target, logits, sampling, 0)


@parametrize("target", [target for target in TARGETS if not target.is_rationed])
def test_the_largest_vocabulary(target):
    logits = torch.randn(1, LARGEST_VOCABULARY)
    logits[0, -3:] = torch.tensor([9.0, 9.5, 9.2])
    assert run(target, logits)[0] == [LARGEST_VOCABULARY - 2]
    assert_draws_as_transformers(target, logits, Sampling(1.0, 40, 0.8), 0)


@parametrize("target", TARGETS)
@parametrize("sampling", SETTINGS[1:])
def test_each_filter_ends_at_the_very_token_that_transformers_does(target, sampling):
    """Each token is faster than all above it, so the last one kept wins, after a long search."""
    logits = varied_logits(1500, torch.bfloat16)[[0, 2, 4]]
    places = logits.argsort(stable=True).argsort()
    unfiltered = probabilities(logits.double(), Sampling(sampling.temperature))
    noise = (unfiltered * (places / 200).exp()).float()
    is_kept = probabilities(logits.double(), sampling) > 0
    expected = places.where(is_kept, 1500).argmin(-1)
    assert run(target, logits, noise, sampling)[0] == expected.tolist()


@parametrize("target", TARGETS)
def test_top_k_keeps_a_whole_tie_and_top_p_its_highest_tokens(target):
    logits, noise = torch.full((1, 1001), 2.0), torch.ones(1, 1001)
    assert run(target, logits, noise, Sampling(top_k=3))[0] == [0]
    assert run(target, logits, noise, Sampling(top_k=3, top_p=0.25))[0] == [750]


@parametrize("target", TARGETS)
def test_a_noise_of_zero_chooses_only_a_token_that_is_kept(target):
    logits, noise = torch.linspace(-4, 0, 400)[None] * 20, torch.ones(1, 400)
    logits[0, 390], logits[0, 391] = -inf, -1e4
    noise[0, [200, 390, 391]] = 0
    for sampling in (Sampling(top_k=20), Sampling(top_p=0.9), Sampling(min_p=0.01)):
        assert run(target, logits, noise, sampling)[0] == [399]
    assert run(target, logits, noise)[0] == [200]


@parametrize("target", TARGETS)
def test_extreme_temperatures(target):
    logits, noise = torch.tensor([[1.0, 30, 29.99, 30, -inf]]), torch.tensor([[1.0, 4, 2, 3, 0.1]])
    assert run(target, logits, noise, Sampling(1e-20, top_p=0.9))[0] == [3]
    assert run(target, logits, noise, Sampling(1e20, min_p=0.5))[0] == [0]


@parametrize("target", [target for target in TARGETS if not target.is_rationed])
@parametrize("sampling", [Sampling(1.4), Sampling(0.8, 12, 0.9), Sampling(top_p=0.6, min_p=0.05)])
def test_tokens_come_as_often_as_their_probabilities_say(target, sampling):
    draws, logits = 20_000, torch.randn(1, 150)
    noise = torch.empty(draws, 150).exponential_()
    tokens, _ = run(target, logits.expand(draws, -1), noise, sampling)
    counts = torch.tensor(tokens).bincount(minlength=150)
    expected = draws * probabilities(logits.double(), sampling)[0]
    is_kept = expected > 0
    assert not counts[~is_kept].any()
    chi_squared = ((counts - expected) ** 2 / expected)[is_kept].sum()
    assert torch.special.gammaincc((is_kept.sum() - 1) / 2, chi_squared / 2) > 1e-4


@parametrize("target", TARGETS)
@parametrize("sampling", [UNFILTERED, Sampling(0.8, 5, 0.9, 0.1)])
def test_a_row_that_multinomial_refuses_ends_with_no_token(target, sampling):
    logits = torch.zeros(5, 1100)
    logits[0, 1099], logits[1, 7], logits[2], logits[3, 0], logits[4, 9] = nan, inf, -inf, -nan, 99
    for row in logits[:4]:
        with pytest.raises(RuntimeError, match="probability"):
            torch.multinomial(probabilities(row[None], sampling), 1)
    found = run(target, logits, torch.ones(5, 1100), sampling, padding=3, ended=[0, 0, 0, 1, 0])
    assert found == [[-1, -1, -1, -1, 9], [1, 1, 1, 1, 0]]


@parametrize("target", TARGETS)
@parametrize("samples", [False, True])
def test_end_tokens_and_padding(target, samples):
    logits = 99 * torch.eye(100)[[0, 5, 77, 8, 5]]
    noise, ended = torch.ones(5, 100) if samples else None, [0, 0, 0, 1, 2**40]
    many = torch.tensor([2**32, 5, *range(10, 78)])
    for ends, padding, expected in [
        (None, -1, [[0, 5, 77, 8, 5], [0, 0, 0, 1, 1]]),
        (torch.tensor([5]), 0, [[0, 5, 77, 0, 0], [0, 1, 0, 1, 1]]),
        (many, 41, [[0, 5, 77, 41, 41], [0, 1, 1, 1, 1]]),
    ]:
        assert run(target, logits, noise, ends=ends, padding=padding, ended=ended) == expected


@parametrize("target", TARGETS)
def test_columns_that_are_apart_and_no_rows(target):
    logits = torch.randn(40, 3).T
    assert run(target, logits)[0] == logits.argmax(-1).tolist()
    assert run(target, logits[:0]) == run(target, logits[:0], torch.ones(0, 40)) == [[], []]


driver = on_every_target


def test_each_instruction_set_chooses_alike(driver):
    for dtype in DTYPES:
        test_greedy_takes_the_first_of_the_highest(driver, dtype)
        test_sampling_from_few_tokens(driver, dtype)
    for sampling in SETTINGS[1:]:
        assert_draws_as_transformers(driver, varied_logits(2900, torch.float32), sampling, 0)
        test_each_filter_ends_at_the_very_token_that_transformers_does(driver, sampling)
    test_greedy_orders_special_values_as_torch_does(driver)
    test_a_noise_of_zero_chooses_only_a_token_that_is_kept(driver)
    test_a_row_that_multinomial_refuses_ends_with_no_token(driver, UNFILTERED)
    test_end_tokens_and_padding(driver, True)


def test_a_gpu_reads_its_arguments_in_place_and_compiles_nothing_for_a_setting():
    tensors = (unaligned(torch.randn(3, 50)), torch.zeros(2, 3).long(), torch.tensor([1]))
    noise, kernels = torch.ones(3, 50), set()
    for sampling in SETTINGS:
        problem, operands = Choose(*tensors, 0, noise, *sampling).prepare()
        assert all(a is b for a, b in zip(operands, (*tensors, noise), strict=True))
        kernels.add(problem.plan(None, None).kernels)
    assert len(kernels) == 1


@parametrize("device", DEVICES)
def test_repeated_calls_follow_their_own_settings(device):
    logits, noise = torch.tensor([[[1.0, 2, 3]], [[0.01, 0.1, 1]]], device=device)
    chosen = torch.zeros(2, 1, dtype=torch.int64, device=device)
    for top_k, token in 2 * [(0, 0), (2, 1), (1, 2)]:
        choose(logits, chosen, noise=noise, top_k=top_k)
        assert chosen.tolist() == [[token], [0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": torch.zeros(2, 9).double()}, "logits must be float32, float16 or bfloat16"),
        ({"logits": torch.zeros(2, 1, 9)}, r"logits must have shape \[batch, V\]"),
        ({"logits": torch.zeros(2, 0)}, "V from 1 to"),
        ({"logits": torch.zeros(1).expand(2, LARGEST_VOCABULARY + 1)}, "V from 1 to"),
        ({"chosen": torch.zeros(2, 2).int()}, "chosen must be torch.int64"),
        ({"chosen": torch.zeros(2, 3).long()}, r"chosen must have shape \[2, 2\]"),
        ({"chosen": torch.zeros(2, 2).long().T}, "chosen must be contiguous"),
        ({"ends": torch.zeros(0).long()}, r"ends must have shape \[1\]"),
        ({"ends": torch.zeros(1).int()}, "ends must be torch.int64"),
        ({"noise": torch.ones(2, 9).half()}, "noise must be torch.float32"),
        ({"noise": torch.ones(1, 9)}, r"noise must have shape \[2, 9\]"),
        ({"noise": torch.ones(2, 9, device="meta")}, "noise is on meta but logits is on cpu"),
        ({"temperature": 0.0}, "temperature must be positive"),
        ({"temperature": nan}, "temperature must be positive"),
        ({"top_k": -1}, "top_k must be positive"),
        ({"top_p": 1.5}, "top_p must be from 0 to 1"),
        ({"min_p": -0.1}, "min_p must be from 0 to 1"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"logits": torch.zeros(2, 9), "chosen": torch.zeros(2, 2).long()}
    choose(**good, noise=torch.ones(2, 9))
    with pytest.raises((TypeError, ValueError), match=message):
        choose(**good | {"noise": torch.ones(2, 9)} | change)
