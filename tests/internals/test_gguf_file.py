"""Reading the GGUF container, whole or split."""

import os
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from tests.support.gguf_files import (
    AWKWARD_NAME,
    NUMBERS,
    PLAIN,
    Q2_0,
    array,
    by_hand,
    entry,
    fails,
    key,
    noise,
    one_of_each_type,
    source,
    text,
    their_writer,
)
from torch_metalq import FORMATS
from torch_metalq._gguf import GgufError, disk, open_gguf, write_gguf


@pytest.fixture
def path(tmp_path):
    return tmp_path / AWKWARD_NAME


@pytest.mark.parametrize("alignment", [1, 32, 4096])
def test_every_type_from_the_gguf_packages_writer(path, alignment):
    tensors = one_of_each_type()
    with their_writer(path) as writer:
        writer.add_custom_alignment(alignment)
        for kind, data in tensors.items():
            writer.add_tensor(kind.name, data.numpy(), raw_dtype=kind)

    file = open_gguf(str(path))
    assert (file.path, file.paths, file.version) == (path, [path], 3)
    assert list(file.tensors) == [kind.name for kind in tensors]
    for theirs in gguf.GGUFReader(path).tensors:
        kind, info = theirs.tensor_type, file.tensors[theirs.name]
        assert (info.shape, info.ggml_type, info.type_name) == ((2, 3, 256), kind, kind.name)
        assert (info.path, info.offset, info.nbytes) == (path, theirs.data_offset, theirs.n_bytes)
        assert info.format == (kind.name.lower() if kind.name in FORMATS else None)
        tensor = file.read(kind.name)
        assert tensor.dtype == PLAIN.get(kind, torch.uint8)
        assert torch.equal(tensor.view(torch.uint8), tensors[kind])


def test_every_kind_of_metadata_from_the_gguf_packages_writer(path):
    expected = {"general.architecture": "llama", "text": "é\0\n", "nested": [[1, 2], ["a"]]}
    with their_writer(path) as writer:
        writer.add_string("text", expected["text"])
        writer.add_array("nested", expected["nested"])
        for kind, value in NUMBERS.items():
            writer.add_key_value(kind.name, value, kind)
            writer.add_key_value(f"{kind.name}s", [value] * 2, Value.ARRAY, sub_type=kind)
            expected |= {kind.name: value, f"{kind.name}s": [value] * 2}
    # By repr, so that neither 1 nor a NumPy scalar passes for True.
    assert repr(open_gguf(path).metadata) == repr(expected)


def test_version_2_with_q2_0_and_an_odd_alignment(path):
    data = noise(96)
    keys = [key(b"general.alignment", Value.UINT32, struct.pack("<I", 24))]
    entries = [entry(b"a", [64, 3], Q2_0), entry(b"b", [64], Q2_0, offset=72)]
    path.write_bytes(by_hand(keys, entries, bytes(data), version=2, alignment=24))
    file = open_gguf(path)
    assert (file.version, file.tensors["a"].type_name, file.tensors["a"].format) == (
        2,
        "Q2_0",
        "q2_0",
    )
    assert torch.equal(file.read("a"), data[:54].view(3, 18))
    assert torch.equal(file.read("b"), data[72:90])


def test_tokens_that_are_not_utf_8_keep_their_bytes(path):
    tokens = [b"\xff", b"\xe2\x82", "€".encode(), b"", b"\xed\xa0\x80"]
    payload = array(Value.STRING, len(tokens), b"".join(map(text, tokens)))
    original = by_hand([key(b"tokens", Value.ARRAY, payload)])
    path.write_bytes(original)
    metadata = open_gguf(path).metadata
    assert [token.encode(errors="surrogateescape") for token in metadata["tokens"]] == tokens
    write_gguf(path, metadata, [])
    assert path.read_bytes() == original


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.BF16])
@pytest.mark.parametrize(
    "halves", [(np.s_[:, :4], np.s_[:, 4:]), (np.s_[:, ::2], np.s_[:, 1::2])], ids=str
)
def test_reading_into_the_halves_of_one_tensor(path, kind, halves):
    data = [
        noise(3, 4, 18) if kind == Type.Q4_0 else torch.randn(3, 4, 32).bfloat16() for _ in "gu"
    ]
    write_gguf(path, {}, [source(n, d, kind, (3, 4, 32)) for n, d in zip("gu", data, strict=True)])
    both = data[0].new_zeros(3, 8, data[0].shape[-1])
    file = open_gguf(path)
    file.read_into("u", both[halves[1]])
    assert not both[halves[0]].any()
    file.read_into("g", both[halves[0]])
    assert torch.equal(both[halves[0]], data[0])
    assert torch.equal(both[halves[1]], data[1])


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        (torch.empty(6, 4), "needs torch.float32 [4, 6]"),
        (torch.empty(4, 6, dtype=torch.int32), "got torch.int32"),
        (torch.empty(4, 6, device="meta"), "on meta"),
        (torch.empty(6, 4).T, "contiguous"),
        (torch.empty(6).expand(4, 6), "separate"),
    ],
)
def test_a_tensor_that_cannot_be_read_into(path, out, cause):
    write_gguf(path, {}, [source("w", torch.ones(4, 6))])
    with fails(path, cause):
        open_gguf(path).read_into("w", out)


def test_reads_ignore_the_default_device_and_a_change_of_directory(path, monkeypatch):
    write_gguf(path, {}, [source("w", torch.ones(4))])
    monkeypatch.chdir(path.parent)
    file = open_gguf(path.name)
    monkeypatch.chdir("..")
    with torch.device("meta"):
        assert file.read("w").tolist() == [1] * 4


def test_reads_that_the_system_caps_or_cuts_short(path, monkeypatch):
    weight, preadv = torch.randn(1000), os.preadv
    write_gguf(path, {}, [source("w", weight)])

    def capped(descriptor, buffers, offset):
        assert len(buffers[0]) <= 100
        return preadv(descriptor, [buffers[0][:37]], offset)

    assert disk._LONGEST_READ < 2**31 - 4096
    monkeypatch.setattr(disk, "_LONGEST_READ", 100)
    monkeypatch.setattr(os, "preadv", capped)
    assert torch.equal(open_gguf(path).read("w"), weight)


def test_a_tensor_beyond_4_gib(path):
    entries = [entry(b"hole", [2**31]), entry(b"w", [8], offset=2**33)]
    with path.open("wb") as file:
        file.write(by_hand([], entries))
        file.seek(2**33, os.SEEK_CUR)
        file.write(struct.pack("<8f", *range(8)))
    assert open_gguf(path).read("w").tolist() == list(range(8))


def test_threads_read_at_once(path):
    weights = {str(index): torch.randn(64, 256) for index in range(8)}
    write_gguf(path, {}, [source(*item) for item in weights.items()])
    file, names = open_gguf(path), list(weights) * 20
    with ThreadPoolExecutor(8) as pool:
        for name, tensor in zip(names, pool.map(file.read, names), strict=True):
            assert torch.equal(tensor, weights[name])


def overwrite_in_place(path):
    later = path.stat().st_mtime_ns + 10**9
    path.write_bytes(bytes(path.stat().st_size))
    os.utime(path, ns=(later, later))


def replace_keeping_the_time(path):
    modified = path.stat().st_mtime_ns
    write_gguf(path, {}, [source("w", torch.zeros(64))])
    os.utime(path, ns=(modified, modified))


def shrink(path):
    os.truncate(path, 100)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (shrink, "changed or replaced"),
        (overwrite_in_place, "changed or replaced"),
        (replace_keeping_the_time, "changed or replaced"),
        (os.unlink, "No such file"),
    ],
)
def test_a_file_that_changes_after_it_is_opened(path, change, cause):
    write_gguf(path, {}, [source("w", torch.ones(64))])
    file = open_gguf(path)
    earlier = file.read("w")
    change(path)
    with fails(path, cause):
        file.read("w")
    assert earlier.tolist() == [1] * 64


@pytest.mark.parametrize(("change", "cause"), [(shrink, "shrank"), (overwrite_in_place, "changed")])
def test_a_file_that_changes_during_a_read(path, monkeypatch, change, cause):
    write_gguf(path, {}, [source("w", torch.ones(64))])
    file, preadv = open_gguf(path), os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: change(path) or preadv(*arguments))
    with fails(path, cause):
        file.read("w")


def test_no_descriptor_is_left_open(path):
    before = set(os.listdir("/dev/fd"))
    write_gguf(path, {}, [source("w", torch.ones(64))])
    file = open_gguf(path)
    file.read("w")
    shrink(path)
    # Kept, so that the collector cannot close what their frames hold.
    errors = []
    for call in (
        partial(file.read, "w"),
        partial(open_gguf, path),
        partial(open_gguf, path.parent),
    ):
        with pytest.raises(GgufError) as caught:
            call()
        errors.append(caught)
    assert set(os.listdir("/dev/fd")) <= before


# Split files


def split(folder, names="abcde", **options):
    folder.mkdir(exist_ok=True)
    with their_writer(folder / "mon modèle.gguf", split_max_tensors=2, **options) as writer:
        for name in names:
            writer.add_tensor(name, np.full(4, ord(name), np.float32))
    return sorted(folder.glob("*.gguf"))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_shard_opens_the_whole(tmp_path, small_first_shard):
    shards = split(tmp_path, small_first_shard=small_first_shard)
    assert len(shards) == 3 + small_first_shard
    for shard in shards:
        file = open_gguf(shard)
        assert (file.path, file.paths) == (shard, shards)
        assert file.metadata == {"general.architecture": "llama"}
        assert [file.read(name).tolist() for name in file.tensors] == [[c] * 4 for c in b"abcde"]


def test_shards_that_are_links_to_nameless_blobs(tmp_path):
    (tmp_path / "blobs").mkdir()
    shards = split(tmp_path / "snapshot")
    for index, shard in enumerate(shards):
        shard.rename(tmp_path / f"blobs/{index}")
        shard.symlink_to(f"../blobs/{index}")
    file = open_gguf(shards[1])
    assert file.paths == shards
    assert file.read("e").tolist() == [ord("e")] * 4


@pytest.mark.parametrize("count", [0, 1])
def test_a_merged_file_keeps_split_keys_but_is_whole(path, count):
    keys = {"split.no": 0, "split.count": count, "split.tensors.count": 1}
    write_gguf(path, keys, [source("w", torch.ones(4))])
    assert list(open_gguf(path).tensors) == ["w"]


@pytest.mark.parametrize("lost", range(3))
def test_a_missing_shard_is_named(tmp_path, lost):
    shards = split(tmp_path)
    shards[lost].unlink()
    with fails(shards[lost], f"shard {lost + 1} of 3 is missing"):
        open_gguf(shards[lost - 1])


@pytest.mark.parametrize(
    ("names", "index", "cause"),
    [
        ("abcde", 2, "but it is shard 3 of 3"),
        ("abcdef", 1, "but it is shard 2 of 3 of a model with 6 tensors"),
        ("cdabe", 1, "'a' is also in"),
        ("ab", 0, "but it is not a shard"),
    ],
)
def test_a_shard_from_elsewhere_is_named(tmp_path, names, index, cause):
    shards = split(tmp_path / "ours")
    split(tmp_path / "other", names)[index].replace(shards[1])
    with fails(shards[1], cause):
        open_gguf(shards[0])


def test_other_faults_in_shards(tmp_path):
    shards = split(tmp_path)
    write_gguf(shards[2], {"split.no": 2, "split.count": 3, "split.tensors.count": 5}, [])
    with fails(shards[0], f"0 in {shards[2].name}"):
        open_gguf(shards[1])
    write_gguf(shards[2], {"split.no": 3, "split.count": 3}, [])
    with fails(shards[2], "split.no = 3"):
        open_gguf(shards[0])
    shrink(shards[1])
    with fails(shards[1], "cut short"):
        open_gguf(shards[0])
    renamed = shards[0].rename(tmp_path / "model.gguf")
    with fails(renamed, "must end in -00001-of-00003.gguf"):
        open_gguf(renamed)
