"""Writing the GGUF container."""

import resource
import weakref
from contextlib import contextmanager

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.support.gguf_files import (
    AWKWARD_NAME,
    PLAIN,
    fails,
    noise,
    one_of_each_type,
    small_file,
    source,
    sources_of,
    their_writer,
)
from torch_metalq._gguf import TensorSource, open_gguf, write_gguf


@pytest.fixture
def path(tmp_path):
    return tmp_path / AWKWARD_NAME


@pytest.mark.parametrize("alignment", [None, 8, 256])
def test_our_file_is_byte_for_byte_the_gguf_packages(path, tmp_path, alignment):
    tensors, tokens = one_of_each_type(), ["a", "é"]
    with their_writer(tmp_path / "theirs.gguf") as writer:
        writer.add_array("tokens", tokens)
        if alignment:
            writer.add_custom_alignment(alignment)
        for kind, data in tensors.items():
            writer.add_tensor(kind.name, data.numpy(), raw_dtype=kind)
    metadata = {"general.architecture": "llama", "tokens": tokens}
    metadata |= {"general.alignment": alignment} if alignment else {}

    typed = {kind: data.view(PLAIN.get(kind, torch.uint8)) for kind, data in tensors.items()}
    for form in (tensors, typed):
        write_gguf(path, metadata, [source(k.name, d, k, (2, 3, 256)) for k, d in form.items()])
        assert path.read_bytes() == (tmp_path / "theirs.gguf").read_bytes()


@pytest.mark.parametrize(
    ("value", "types"),
    [
        (True, "BOOL"),
        ("", "STRING"),
        (2**32 - 1, "UINT32"),
        (gguf.LlamaFileType.MOSTLY_Q4_0, "UINT32"),
        (-1, "INT32"),
        (2**32, "INT64"),
        (2**63, "UINT64"),
        (0.5, "FLOAT32"),
        (float("-inf"), "FLOAT32"),
        (np.uint16(7), "UINT16"),
        (np.float64(0.1), "FLOAT64"),
        (np.array(7, np.int8), "INT8"),
        (b"\0\xff", "ARRAY UINT8"),
        ([1, 2], "ARRAY INT32"),
        ((gguf.TokenType.NORMAL, 3), "ARRAY INT32"),
        ([-1, 2**31], "ARRAY INT64"),
        ([0, 0.5], "ARRAY FLOAT32"),
        ([True, False], "ARRAY BOOL"),
        (["a", ""], "ARRAY STRING"),
        ([np.uint32(1)], "ARRAY UINT32"),
        (np.arange(6, dtype=">i2")[::2], "ARRAY INT16"),
    ],
    ids=repr,
)
def test_metadata_types_as_the_gguf_package_reads_them(path, value, types):
    write_gguf(path, {"k": value}, [])
    field = gguf.GGUFReader(path).fields["k"]
    assert " ".join(kind.name for kind in field.types) == types
    expected = list(value) if types.startswith("ARRAY") else value
    assert field.contents() == open_gguf(path).metadata["k"] == expected


def test_a_string_as_long_as_a_whole_tokenizer(path):
    metadata = {"json": "€" * 2**20, "next": 1}
    write_gguf(path, metadata, [])
    assert open_gguf(path).metadata == metadata


def test_empty_and_nested_arrays(path):
    write_gguf(path, {"a": [], "b": b"", "c": [b"\1", [], ["x"]], "d": np.eye(2)}, [])
    expected = {"a": [], "b": [], "c": [[1], [], ["x"]], "d": [[1, 0], [0, 1]]}
    assert open_gguf(path).metadata == expected


def test_views_parameters_scalars_and_empty_tensors(path):
    tensors = {
        "transposed": torch.randn(3, 5).T,
        "expanded": torch.randn(3).expand(2, 3),
        "offset": torch.randn(9)[1:],
        "empty": torch.ones(0, 4),
        "parameter": torch.nn.Parameter(torch.randn(4)),
        "scalar": torch.tensor(2.5),
    }
    write_gguf(path, {}, [source(*item) for item in tensors.items()])
    file = open_gguf(path)
    for name, tensor in tensors.items():
        assert torch.equal(file.read(name), tensor), name
    with fails(path, "no tensor 'absent'"):
        file.read("absent")


def test_only_one_tensor_is_held_at_a_time(path):
    loaded = []

    def load():
        assert all(earlier() is None for earlier in loaded)
        memory = np.ones(8, np.float32)
        loaded.append(weakref.ref(memory))
        return torch.from_numpy(memory)

    write_gguf(path, {}, [TensorSource(name, (8,), Type.F32, load) for name in "abc"])
    assert len(loaded) == 3


def test_writing_over_the_file_being_read(path):
    small_file(path)
    file = open_gguf(path)
    blocks = file.read("blocks")
    write_gguf(path, {"longer": "x" * 1000}, sources_of(file)[::-1])
    assert torch.equal(open_gguf(path).read("blocks"), blocks)


@contextmanager
def leaves_the_old_file(path):
    path.write_bytes(b"old")
    yield
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")


ENDLESS = []
ENDLESS.append(ENDLESS)
BAD_CONTENTS = {
    "'k': GGUF has no type for NoneType": ({"k": None}, []),
    "int mixed with str": ({"k": [1, "a"]}, []),
    "bool mixed with int": ({"k": [True, 2]}, []),
    "no type for float16": ({"k": np.float16(1)}, []),
    "64 bits": ({"k": 2**64}, []),
    "too large for float32": ({"k": [1e39]}, []),
    "UTF-8": ({"k": "\ud800"}, []),
    "nested": ({"k": ENDLESS}, []),
    "key 1: a name must be a string": ({1: 1}, []),
    "power of two": ({"general.alignment": 24}, []),
    "1 to 63 bytes": ({}, [source("é" * 32, torch.ones(1))]),
    "appears twice": ({}, [source("w", torch.ones(1))] * 2),
    "unknown ggml type 99": ({}, [source("w", torch.ones(1), 99)]),
    "5 dimensions": ({}, [source("w", torch.ones(1, 1, 1, 1, 1))]),
    "does not fill": ({}, [source("w", noise(2, 9), Type.Q4_0, (2, 16))]),
    "got torch.bfloat16": ({}, [source("w", torch.ones(2).bfloat16(), Type.F16)]),
    "got torch.float32 [3, 2]": ({}, [source("w", torch.ones(3, 2), shape=(2, 3))]),
}


@pytest.mark.parametrize("cause", BAD_CONTENTS)
def test_what_cannot_be_written(path, cause):
    with leaves_the_old_file(path), fails(path, cause):
        write_gguf(path, *BAD_CONTENTS[cause])


def test_ctrl_c_during_a_write(path):
    def interrupt():
        raise KeyboardInterrupt

    tensors = [source("a", torch.ones(2**16)), TensorSource("b", (1,), Type.F32, interrupt)]
    with leaves_the_old_file(path), pytest.raises(KeyboardInterrupt):
        write_gguf(path, {}, tensors)


def test_a_write_that_runs_out_of_room(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with leaves_the_old_file(path):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, limits[1]))
        try:
            with pytest.raises(OSError, match=f"too large.*{path.name}"):
                write_gguf(path, {}, [source("w", torch.ones(2**16))])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
