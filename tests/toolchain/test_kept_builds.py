"""A kept build is reused exactly while all that went into it is the same."""

import shutil

import pytest

from tests.support.builds import kept


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "sources" / "include").mkdir(parents=True)
    (tmp_path / "sources" / "include" / "a.h").write_text("one")
    return tmp_path / "sources"


def build_with(text, *inputs):
    return kept("result", inputs, lambda path: path.write_text(text)).read_text()


def test_the_key_follows_contents_names_and_flags_but_not_the_folder(sources, tmp_path):
    assert build_with("first", sources, "-O1") == "first"
    assert build_with("moved", shutil.copytree(sources, tmp_path / "moved"), "-O1") == "first"
    assert build_with("flag", sources, "-O2") == "flag"
    (sources / "include" / "a.h").write_text("two")
    assert build_with("edited", sources, "-O1") == "edited"
    (sources / "include" / "a.h").rename(sources / "include" / "b.h")
    assert build_with("renamed", sources, "-O1") == "renamed"


def test_a_failed_build_is_not_kept(sources):
    def fail(path):
        path.write_text("half")
        raise OSError("the disk is full")

    with pytest.raises(OSError, match="full"):
        kept("result", [sources], fail)
    assert build_with("whole", sources) == "whole"


def test_a_build_whose_sources_were_edited_meanwhile_is_not_kept(sources):
    def build(path):
        (sources / "late.h").touch()
        path.write_text("mixed")

    with pytest.raises(RuntimeError, match="changed while it was built"):
        kept("result", [sources], build)
    (sources / "late.h").unlink()
    assert build_with("clean", sources) == "clean"
