"""A streaming model whose file goes wrong, that is interrupted, or that two threads share."""

import errno
import linecache
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
import torch

import torch_metalq as mq
from tests.support.arenas import file_cache
from tests.support.gguf_fixtures import fixture
from tests.support.streamed import IDS, LEAST, load_folder, logits, mixed_model
from tests.support.targets import DEVICES, parametrize
from torch_metalq import _stream
from torch_metalq._stream.files import PAGE, StoredLayer


@contextmanager
def rewritten(path, change):
    data, status = path.read_bytes(), path.stat()
    path.write_bytes(change(data))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 10**9))
    yield
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def emptied(path):
    return rewritten(path, lambda data: b"")


def overwritten(path):
    return rewritten(path, lambda data: data[::-1])


@contextmanager
def removed(path):
    aside = path.rename(path.with_suffix(".aside"))
    yield aside
    aside.replace(path)


@contextmanager
def replaced(path):
    with removed(path) as aside:
        path.write_bytes(aside.read_bytes()[::-1])
        shutil.copystat(aside, path)
        yield


@contextmanager
def turned_into_a_pipe(path):
    with removed(path):
        os.mkfifo(path)
        yield


@contextmanager
def failing_now_and_then(path):
    calls, preadv = count(), os.preadv

    def read(*arguments):
        if next(calls) % 5 == 4:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return preadv(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "preadv", read)
        yield


FAULTS = [emptied, overwritten, removed, replaced, turned_into_a_pipe, failing_now_and_then]


@parametrize("device", DEVICES)
@parametrize("kind", ["gguf", "safetensors"])
def test_a_bad_file_is_named_and_the_model_recovers_with_it(kind, device, tmp_path):
    path = tmp_path / f"model.{kind}"
    if kind == "gguf":
        shutil.copy(fixture("olmoe"), path)
        model = mq.load_gguf(path, device=device, expert_budget=3 * PAGE)
    else:
        mixed_model().save_pretrained(tmp_path)
        model = load_folder(tmp_path, LEAST, device)
    expected = logits(model)
    for fault in FAULTS:
        with fault(path):
            for _ in range(2):
                with pytest.raises(OSError, match=f"cannot read experts from {path}: "):
                    logits(model)
        assert torch.equal(logits(model), expected), fault.__name__


@contextmanager
def interrupted_at(step):
    """At that line of those which the package for streaming runs on this thread."""
    steps, home = count(), str(Path(_stream.__file__).parent)

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(home):
            return None
        # Python takes no signal on entering `try` or leaving `with`, but shows a tracer both.
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        is_immune = line.lstrip().startswith(("with ", "try:"))
        if event == "line" and not is_immune and next(steps) == step:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.fixture
def layers(tmp_path, device):
    """A resident layer, and its twin with three slots for four experts."""
    paths = {"path": fixture("olmoe"), "device": device, "dtype": torch.float32}
    models = mq.load_gguf(**paths), mq.load_gguf(**paths, expert_budget=3 * PAGE)
    return [model.model.layers[0].mlp.experts for model in models]


def inputs_for(layer, ids, device):
    tensors = torch.randn(len(ids), layer.down_proj.shape[1]), torch.tensor(ids)
    return [tensor.to(device) for tensor in (*tensors, torch.rand(len(ids), 2))]


@parametrize("device", DEVICES)
@parametrize("is_cached", [True, False])
def test_an_interruption_at_any_line_leaves_it_right(layers, device, is_cached):
    resident, streamed = layers
    inputs = inputs_for(resident, [[0, 1], [2, 3]], device)
    expected = resident(*inputs)
    streamed(*inputs)
    for step in count():
        try:
            with file_cache(is_cached), interrupted_at(step):
                streamed(*inputs)
        except KeyboardInterrupt:
            assert torch.equal(streamed(*inputs), expected), step
        else:
            break
    assert step > 60


@parametrize("device", DEVICES)
@file_cache(is_used=False)
def test_a_read_that_outlives_its_call_cannot_spoil_the_next(layers, device, monkeypatch):
    resident, streamed = layers
    has_started, may_go_on, has_ended = (threading.Event() for _ in range(3))
    read = StoredLayer.read

    def slow(layer, expert, slot):
        if expert == 3:
            has_started.set()
            may_go_on.wait(0.5)
        read(layer, expert, slot)
        if expert == 3:
            has_ended.set()

    streamed(*inputs_for(resident, [[0, 1]], device))
    monkeypatch.setattr(StoredLayer, "read", slow)
    store = streamed._store
    next(store.arena_on(store.device).waves(0, torch.tensor([[0, 3]], device=device)))
    assert has_started.wait(30)
    inputs = inputs_for(resident, [[2, 1]], device)
    streamed(*inputs)
    may_go_on.set()
    assert has_ended.wait(30)
    assert torch.equal(streamed(*inputs), resident(*inputs))


# torch's own MPS ops are not safe on two threads.
@parametrize("device", [device for device in DEVICES if device != "mps"])
def test_two_threads_share_one_model(device, tmp_path):
    mixed_model().save_pretrained(tmp_path)
    model = load_folder(tmp_path, LEAST, device)
    prompts = [IDS, IDS.flip(1) + 1]
    expected = [logits(model, ids) for ids in prompts]

    def run(ids):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return [logits(model, ids) for _ in range(15)]

    with ThreadPoolExecutor(2) as pool:
        for results, wanted in zip(pool.map(run, prompts), expected, strict=True):
            assert all(torch.equal(result, wanted) for result in results)
