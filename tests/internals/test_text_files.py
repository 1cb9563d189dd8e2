import codecs
import gzip
import random
from pathlib import Path

import pytest

from torch_metalq._cli.text_files import read_text

PROSE = "“Déjà vu,” she said — twice, and then once more for good measure.\n\nIt cost €5.\n"
CHINESE = "一二三四五六七八九十、天地玄黄宇宙洪荒。\n" * 3


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "text").write_bytes(data)
        return read_text(tmp_path / "text", 1)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("copies", [1, 300])
@pytest.mark.filterwarnings("error")
def test_unicode_with_or_without_a_mark_and_any_line_end(read, encoding, copies):
    for text in (copies * part for part in (PROSE, CHINESE, "Да, это так.\n", "Hi there\n")):
        for mark in ("", "\ufeff"):
            for end in ("\n", "\r\n", "\r"):
                assert read((mark + text.replace("\n", end)).encode(encoding)) == text


def test_accents_are_joined_to_their_letters(read):
    assert read("cafe\u0301".encode()) == "caf\u00e9"


@pytest.mark.parametrize("text", [PROSE, "It cost £5.\n", "Ask the naïve señor.\n", "Ærø på\n"])
@pytest.mark.parametrize("plain_lines", [0, 10_000])
def test_windows_1252_is_read_and_named(read, text, plain_lines):
    text = "This line has only plain letters.\n" * plain_lines + text
    with pytest.warns(UserWarning, match="read as Windows-1252"):
        assert read(text.encode("cp1252")) == text
    assert read(text.encode()) == text


def test_another_code_page_is_told_how_to_save_the_file(read):
    with pytest.warns(UserWarning, match="give it as UTF-8"):
        read("Это написано по-русски.".encode("cp1251"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_only_the_start_of_a_long_file_is_read_even_if_that_splits_a_character(read, encoding):
    text = "a" * 2 + "😀" * 600_000
    start = read(text.encode(encoding))
    assert text.startswith(start)
    assert 200_000 < len(start) < 300_000


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF16_LE + " \r\n".encode("utf-16-le"), "is empty"),
        (bytes(1000), "binary"),
        (random.Random(0).randbytes(5000), "binary"),
        (gzip.compress(PROSE.encode(), mtime=0), "binary.*gzip"),
        ((Path(__file__).parents[1] / "fixtures" / "imatrix" / "llama.dat").read_bytes(), "binary"),
        (b"%PDF-1.7\n1 0 obj", "binary.*pdf"),
        ("吾輩は猫である。名前はまだ無い。".encode("shift_jis"), "give it as UTF-8"),
        (PROSE.encode() + b"caf\xe9 au lait", "not valid UTF-8 in line 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_what_is_not_text_is_named(read, data, message):
    with pytest.raises(ValueError, match=message):
        read(data)
