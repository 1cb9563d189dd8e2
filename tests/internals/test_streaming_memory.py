"""What a model with a budget holds besides its weights."""

import platform

import pytest
import torch

import torch_metalq as mq
from tests.support.gguf_fixtures import fixture
from torch_metalq._base import heap
from torch_metalq._gguf import open_gguf, write_gguf
from torch_metalq._gguf.values import CompactStrings, Cursor, find_strings

with_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


def test_compact_strings_are_the_file_s_strings(tmp_path):
    strings = ["", "a", "\u2581caf\u00e9", "", "\U0001f600\0"]
    write_gguf(tmp_path / "a.gguf", {"general.architecture": "llama", "k": strings}, {})
    compact = open_gguf(tmp_path / "a.gguf", compact=True).metadata["k"]
    assert isinstance(compact, CompactStrings)
    assert list(compact) == [compact[index] for index in range(-5, 0)] == strings
    assert compact[1::2] == strings[1::2]
    with pytest.raises(IndexError):
        compact[5]


def test_only_whole_strings_are_found_among_compact_ones():
    strings = ["a<", "s>", "", "<s>", "<s>x", "\u2581<s>", "</s>", "", "<s>", "</"]
    compact = CompactStrings(text.encode() for text in strings)
    for held in (compact, strings):
        found = find_strings(held, {"</s>", "<s>", "<pad>", "s", "\u2581<s>"})
        assert list(found.items()) == [("<s>", 8), ("\u2581<s>", 5), ("</s>", 6)]


def test_loading_a_model_does_not_build_its_vocabulary(monkeypatch):
    path, built = fixture("granitemoe"), []
    tokens = open_gguf(path).metadata["tokenizer.ggml.tokens"]

    def noting(build):
        return lambda *arguments: built.append(build(*arguments)) or built[-1]

    monkeypatch.setattr(Cursor, "_string", noting(Cursor._string))
    monkeypatch.setattr(CompactStrings, "_decode", noting(CompactStrings._decode))
    mq.load_gguf(path, device="cpu")
    assert 0 < len(built) < len(tokens) / 4


def strand(nbytes):
    """Frees this much of the heap, in holes between the blocks that it returns."""
    blocks = [b"x" * (1 << 16) + bytes([index % 256]) for index in range(nbytes >> 15)]
    return blocks[::2]


@with_glibc
@pytest.mark.parametrize(
    ("slack", "scratches", "is_returned"),
    [
        (1 << 20, [1, 1, 1], True),
        (1 << 20, [1, 1], False),
        (1 << 20, [1 << 19, 1 << 19], True),
        (1 << 30, [1, 1, 1], False),
        (1 << 30, [1 << 20], True),
    ],
)
def test_freed_memory_goes_back_after_growth_or_large_scratch(slack, scratches, is_returned):
    trimmer, stranded = heap.Trimmer(slack, period=3), 16 << 20
    trimmer._trim()
    kept = strand(stranded)
    before = heap.resident_bytes()
    for scratch in scratches:
        trimmer.after(scratch)
    assert (before - heap.resident_bytes() > stranded / 2) == is_returned
    del kept


@with_glibc
@pytest.mark.parametrize(("scratch", "is_returned"), [(1, False), (1 << 20, True)])
def test_freed_memory_goes_back_before_large_scratch(scratch, is_returned):
    kept = strand(stranded := 16 << 20)
    before = heap.resident_bytes()
    heap.Trimmer(0, period=1).before(scratch)
    assert (before - heap.resident_bytes() > stranded / 2) == is_returned
    del kept


@with_glibc
def test_a_streamed_model_gives_freed_memory_back():
    model = mq.load_gguf(fixture("granitemoe"), device="cpu", expert_budget="100%")
    ids, stranded = torch.tensor([[3]]), 16 << 20
    with torch.no_grad():
        model(ids)
        kept = strand(stranded)
        before = heap.resident_bytes()
        model(ids)
    assert before - heap.resident_bytes() > stranded / 2
    del kept
