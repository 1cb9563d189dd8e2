"""A bad GGUF file gets a quick error that names the cause."""

import os
import random
import struct
import tracemalloc

import pytest
import safetensors.torch
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from tests.support.gguf_files import (
    AWKWARD_NAME,
    array,
    by_hand,
    entry,
    fails,
    key,
    small_file,
    text,
)
from torch_metalq._gguf import GgufError, open_gguf


@pytest.fixture
def path(tmp_path):
    return tmp_path / AWKWARD_NAME


ONE = key(b"k", Value.UINT8, b"\1")
BAD_FILES = {
    "empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "old GGML": b"tjgg\3\0\0\0" + bytes(64),
    "safetensors": safetensors.torch.save({"w": torch.ones(2)}),
    "HTML": b"\n<!DOCTYPE html><html>",
    "starts with b'Entry no'": b"Entry not found",
    "version 1;": by_hand(version=1),
    "version 4;": by_hand(version=4),
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "1,000 tensors": b"GGUF" + struct.pack("<IQQ", 3, 1000, 0),
    "1,000 keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 1000),
    "a name of 0 bytes": by_hand([bytes(64)]),
    "'k': a string of 1,000 bytes": by_hand([key(b"k", Value.STRING, struct.pack("<Q", 1000))]),
    "'k': 1,000 strings": by_hand([key(b"k", Value.ARRAY, array(Value.STRING, 1000))]),
    "unknown value type 13": by_hand([key(b"k", 13, b"\0")]),
    "nested": by_hand([key(b"k", Value.ARRAY, array(Value.ARRAY, 1) * 5000)]),
    "key 'k' appears twice": by_hand([ONE, ONE]),
    "positive integer, got 0": by_hand([key(b"general.alignment", Value.UINT32, bytes(4))]),
    "positive integer, got '8'": by_hand([key(b"general.alignment", Value.STRING, text(b"8"))]),
    "'w': unknown ggml type 99": by_hand([], [entry(b"w", [8], 99)], bytes(32)),
    "Q4_0_4_4": by_hand([], [entry(b"w", [32], 31)], bytes(32)),
    "5 dimensions": by_hand([], [entry(b"w", [1] * 5)], bytes(32)),
    "impossible": by_hand([], [entry(b"w", [0, 2**40, 2**40])]),
    "width of 48 does not fill Q4_0's": by_hand([], [entry(b"w", [48, 2], Type.Q4_0)], bytes(64)),
    "tensor 'w' appears twice": by_hand([], [entry(b"w", [8])] * 2, bytes(64)),
    "past the end": by_hand([], [entry(b"w", [9])], bytes(32)),
    "overlaps tensor 'a'": by_hand([], [entry(b"a", [16]), entry(b"b", [8], 0, 32)], bytes(64)),
    "after tensor 'a'": by_hand([], [entry(b"a", [8]), entry(b"b", [8], 0, 64)], bytes(96)),
    "after tensor 'w' (F16 [16])": by_hand([], [entry(b"w", [16], Type.F16)], bytes(64)),
    "after the header": by_hand([], [], bytes(64)),
    r"'\x1b[2J\n'": by_hand([], [entry(b"\x1b[2J\n", [8], 99)]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_the_cause(path, cause):
    path.write_bytes(BAD_FILES[cause])
    with fails(path, cause):
        open_gguf(path)


def test_paths_that_are_not_files(path):
    with fails(path, "No such file"):
        open_gguf(path)
    with fails(path.parent, "a folder"):
        open_gguf(path.parent)
    os.mkfifo(path)
    with fails(path, "a pipe"):
        open_gguf(path)


@pytest.mark.parametrize(
    "damaged",
    [
        key(b"k", Value.STRING, struct.pack("<Q", 2**28)),
        key(b"k", Value.STRING, struct.pack("<Q", 2**24)),
        key(b"k", Value.ARRAY, array(Value.UINT8, 2**24)),
        key(b"k", Value.ARRAY, array(Value.STRING, 2**24)),
        struct.pack("<Q", 2**24),
    ],
    ids=["string", "shorter string", "numbers", "strings", "name"],
)
def test_an_absurd_length_that_fits_in_a_large_file_allocates_nothing(path, damaged):
    path.write_bytes(by_hand([damaged]))
    os.truncate(path, 2**30)
    tracemalloc.start()
    try:
        with fails(path, "damaged"):
            open_gguf(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_file_cut_at_any_byte(path):
    for size in reversed(range(1, len(small_file(path)))):
        os.truncate(path, size)
        with fails(path, "cut short"):
            open_gguf(path)


def mutated(original, rng):
    data = bytearray(original)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        extreme = max(2 ** rng.randrange(64) - rng.randrange(2), 0).to_bytes(8, "little")
        start, stop, patch = rng.choice(
            [
                (at, at + 1, rng.randbytes(1)),
                (at, at + 1, bytes([rng.randrange(14)])),
                (at, at + 8, extreme),
                (at, at + rng.randint(1, 8), b""),
                (at, at, rng.randbytes(rng.randint(1, 8))),
            ]
        )
        data[start:stop] = patch
    return bytes(data)


def opens_and_reads(path, data):
    """False for a `GgufError`, the only error allowed."""
    with path.open("r+b") as raw:
        raw.write(data)
        raw.truncate()
    try:
        file = open_gguf(path)
    except GgufError as error:
        message = str(error)
    else:
        for name, info in file.tensors.items():
            stored = file.read(name).flatten().view(torch.uint8) if info.nbytes else []
            assert bytes(stored) == data[info.offset :][: info.nbytes]
        return True
    assert message.startswith(str(path))
    assert message.isprintable()
    return False


def test_mutated_files_read_truly_or_fail_cleanly(path):
    original, rng = small_file(path), random.Random(0)
    outcomes = [opens_and_reads(path, mutated(original, rng)) for _ in range(3000)]
    assert 100 < sum(outcomes) < 2900
