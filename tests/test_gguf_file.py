import os
import random
import resource
import struct
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from torch_metalq import FORMATS
from torch_metalq._gguf import GgufError, TensorSource, disk, open_gguf, write_gguf

Q2_0 = 42
PLAIN = {
    Type.F32: torch.float32,
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
    Type.F64: torch.float64,
    Type.I8: torch.int8,
    Type.I16: torch.int16,
    Type.I32: torch.int32,
    Type.I64: torch.int64,
}
NUMBERS = {
    Value.UINT8: 255,
    Value.INT8: -128,
    Value.UINT16: 65535,
    Value.INT16: -32768,
    Value.UINT32: 2**32 - 1,
    Value.INT32: -(2**31),
    Value.UINT64: 2**64 - 1,
    Value.INT64: -(2**63),
    Value.FLOAT32: 0.375,
    Value.FLOAT64: 0.1,
    Value.BOOL: True,
}


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def one_of_each_type():
    """Bytes for a [2, 3, 256] tensor of every type that the gguf package knows."""
    sizes = gguf.GGML_QUANT_SIZES.items()
    return {kind: noise(2, 3, 256 // values * nbytes) for kind, (values, nbytes) in sizes}


def source(name, tensor, ggml_type=Type.F32, shape=None):
    return TensorSource(name, tensor.shape if shape is None else shape, ggml_type, lambda: tensor)


def sources_of(file):
    infos = file.tensors.values()
    return [TensorSource(t.name, t.shape, t.ggml_type, partial(file.read, t.name)) for t in infos]


@contextmanager
def their_writer(path, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    yield writer
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def fails(path, cause):
    with pytest.raises(GgufError) as caught:
        yield
    assert str(path) in str(caught.value)
    assert cause in str(caught.value).replace(str(path), "")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle à moi.gguf"


# Files laid out by hand, for what no writer would write.


def text(data):
    return struct.pack("<Q", len(data)) + data


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def array(kind, count, payload=b""):
    return struct.pack("<IQ", kind, count) + payload


def entry(name, ggml_shape, kind=Type.F32, offset=0):
    rank = len(ggml_shape)
    return text(name) + struct.pack(f"<I{rank}QIQ", rank, *ggml_shape, kind, offset)


def by_hand(keys=(), entries=(), data=b"", version=3, alignment=32):
    counts = struct.pack("<IQQ", version, len(entries), len(keys))
    header = b"".join([b"GGUF", counts, *keys, *entries])
    return header + bytes(-len(header) % alignment) + data


# Reading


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


# Bad files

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


def small_file(path):
    metadata = {"general.alignment": 8, "s": "text", "t": ["a", "bc"], "n": [[1.5], [2]], "b": True}
    tensors = [
        source("blocks", noise(2, 18), Q2_0, (2, 64)),
        source("empty", torch.ones(0, 3)),
        source("floats", torch.ones(2, 1, 3)),
    ]
    write_gguf(path, metadata, tensors)
    return path.read_bytes()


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


# Writing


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
