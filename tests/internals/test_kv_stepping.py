"""The form of a QuantKVCache's step that is recorded, against the same steps taken eagerly."""

import copy
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_metalq as mq
from tests.support.kv_models import error, feed, make, on_real_devices, tokens
from tests.support.models import CACHE
from torch_metalq._hf.cache import layer, stepping


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.calls.append((func, args, kwargs or {}, result))
        return result

    def outline(self):
        return tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype), self.calls)

    def replay(self, replaced):
        """The last result, with some tensors from outside replaced, by their ids."""
        known = dict(replaced)
        for func, *arguments, result in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda x: known.get(id(x), x), arguments)
            found = func(*args, **kwargs)
            known.update(zip(map(id, tree_leaves(result)), tree_leaves(found), strict=True))
        return found


def step(model, steps, token, positions):
    mask = torch.ones(len(token), 1000, dtype=torch.bool, device=token.device)
    with steps.step(mask, mask) as cache:
        return model(token, attention_mask=mask, position_ids=positions, **{CACHE: cache}).logits


def prompted(model, batch=1, **settings):
    cache = mq.QuantKVCache(model, **settings)
    feed(model, cache, tokens(batch, 5), [5])
    return cache


@on_real_devices
@pytest.mark.parametrize(("kind", "most"), [("gemma2", None), ("gpt_oss", 80), ("mistral", None)])
def test_steps_equal_eager_ones_through_growth_and_a_wrap(device, kind, most, monkeypatch):
    monkeypatch.setattr(stepping, "_LEAST_GROWTH", 8)
    model, ids = make(kind, device), tokens(2, 80, device)
    mask = torch.ones_like(ids)
    mask[1, :57] = 0
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    cache = mq.QuantKVCache(model, max_cache_len=most)
    cache._expect(61)
    feed(model, cache, ids, [60], mask)
    eager = copy.deepcopy(cache)
    expected = feed(model, eager, ids, [1] * 20, mask, start=60)

    length = torch.tensor([60], device=device)
    steps, found, rooms = cache._stepping(length), [], set()
    for i in range(60, 76):
        rooms.add(steps.reserve(i + 1))
        found.append(step(model, steps, ids[:, i : i + 1], positions[:, i : i + 1]))
        length += 1
    assert rooms == {"gemma2": {61, 70, 79}, "gpt_oss": {80}, "mistral": {61, sys.maxsize}}[kind]
    # The last step ran ahead, and is not wanted.
    steps.finish(75)
    length.zero_()
    assert cache.get_seq_length() == 75
    # It has taken a slot of the ring all the same.
    with pytest.raises(ValueError, match="can go back to 11"):
        cache.crop(10)
    found[-1] = feed(model, cache, ids, [1] * 5, mask, start=75)
    assert error(torch.cat(found, 1), expected) < 1e-5


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "gpt2"])
def test_two_steps_record_alike_and_touch_the_cache_in_two_operators(kind):
    model, length, tapes = make(kind), torch.tensor([4]), [Tape(), Tape()]
    steps = prompted(model)._miniature(4)._stepping(length)
    for tape, token in zip(tapes, tokens(2, 1).split(1), strict=True):
        with tape:
            step(model, steps, token, length[None])
        length += 1
    assert tapes[0].outline() == tapes[1].outline()
    names = [func.name() for func, *_ in tape.calls]
    assert "aten::_local_scalar_dense" not in names
    held = {tensor.untyped_storage().data_ptr() for tensor in steps.tensors()}
    touching = [
        (func.name(), args[:3] + args[4:8])
        for func, args, *_ in tape.calls
        if any(torch.is_tensor(x) and x.untyped_storage().data_ptr() in held for x in args)
    ]
    assert [name for name, _ in touching] == ["metalq::_kv_append", "metalq::_kv_attention"] * 2
    assert {id(x) for _, args in touching for x in args} == set(map(id, steps.tensors()))
    first = names.index("metalq::_kv_append")
    assert names[first + 1] == "metalq::_kv_attention"


def test_a_tape_from_the_miniature_replays_on_the_real_tensors():
    model, ids = make("gemma3_text"), tokens(2, 203)
    cache = mq.QuantKVCache(model, seed=3, max_cache_len=300)
    feed(model, cache, ids, [200])
    expected = feed(model, copy.deepcopy(cache), ids, [1] * 3, start=200)

    state = torch.get_rng_state()
    small, token, length = cache._miniature(4), ids[:, :1].clone(), torch.tensor([4])
    assert torch.get_rng_state().equal(state)
    assert small.get_seq_length() == 4
    assert small.layers[1].capacity < 200
    eager = feed(model, copy.deepcopy(small), token, [1])
    recorded, real = small._stepping(length), cache._stepping(length)
    with Tape() as tape, recorded.step(None, None) as shown:
        found = model(token, **{CACHE: shown}).logits
    assert error(found, eager) < 1e-5

    replaced = dict(zip(map(id, recorded.tensors()), real.tensors(), strict=True))
    for i in range(3):
        token.copy_(ids[:, 200 + i, None])
        length.fill_(200 + i)
        assert error(tape.replay(replaced), expected[:, i : i + 1]) < 1e-5


def test_a_kind_is_shared_exactly_by_caches_with_the_same_operators():
    model = make("gemma2")

    def kind(cache):
        return cache._stepping(torch.tensor([5])).kind

    usual = prompted(model)
    alike = usual._miniature(4), prompted(model, seed=1), prompted(model, max_cache_len=9)
    assert {kind(cache) for cache in alike} == {kind(usual)}
    others = [
        *(prompted(model, key_bits=4), prompted(model, value_bits=8), prompted(model, batch=2)),
        *(prompted(model, centroids=torch.randn(16, 16)), prompted(make("mistral")), usual),
    ]
    assert len({kind(cache) for cache in others}) == len(others)


def test_room_grows_rarely_and_not_past_a_fixed_size():
    model, length = make(), torch.tensor([5])
    steps = prompted(model)._stepping(length)
    assert steps.reserve(6) == 5 + layer._LEAST_GROWTH
    assert len({steps.reserve(positions) for positions in range(200, 2200)}) == 4
    with pytest.raises(ValueError, match="holds 9 tokens, but this call may need 10"):
        prompted(model, max_cache_len=9)._stepping(length).reserve(10)


def test_what_cannot_be_a_step_is_refused():
    model, length = make(), torch.tensor([5])
    with pytest.raises(ValueError, match="holds a prompt"):
        mq.QuantKVCache(model)._stepping(length)
    with pytest.raises(ValueError, match="length must be int64"):
        prompted(model)._stepping(length.int())
    steps = prompted(model)._stepping(length)
    with pytest.raises(ValueError, match="takes keys of shape"), steps.step(None, None) as shown:
        model(tokens(1, 2), **{CACHE: shown})
    with (
        pytest.raises(ValueError, match="chunks or other overlays"),
        steps.step(None, None) as shown,
    ):
        model(tokens(1, 1), is_causal=False, **{CACHE: shown})
