import errno
import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from torch_metalq._base import disk_cache
from torch_metalq._base.files import replacing_file, replacing_folder


def tree(root):
    return {
        str(path.relative_to(root)): path.read_bytes() if path.is_file() else None
        for path in root.rglob("*")
    }


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write_file(path, failure=None):
    with replacing_file(path) as temporary:
        temporary.write_bytes(b"new")
        if failure:
            raise failure


def write_folder(path, failure=None):
    with replacing_folder(path) as temporary:
        (temporary / "weights").write_bytes(b"new")
        if failure:
            raise failure


def assert_refused(replacing, path, message):
    with pytest.raises(OSError, match=message) as caught, replacing(path):
        pytest.fail("the work began")
    assert str(Path(path).absolute()) in str(caught.value)


@pytest.fixture
def umask():
    previous = os.umask(0o027)
    yield
    os.umask(previous)


def test_a_file_changes_only_at_the_end(tmp_path):
    target = tmp_path / "modèle à moi.gguf"
    target.write_bytes(b"old")
    with replacing_file(str(target)) as temporary:
        assert temporary.parent == tmp_path
        temporary.write_bytes(b"new")
        assert target.read_bytes() == b"old"
    assert tree(tmp_path) == {target.name: b"new"}


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_appears_only_at_the_end(tmp_path, exists):
    target = tmp_path / "out"
    if exists:
        target.mkdir()
    with replacing_folder(f"{target}/") as temporary:
        assert temporary.parent == tmp_path
        (temporary / "weights").write_bytes(b"new")
        assert not (target / "weights").exists()
    assert tree(tmp_path) == {"out": None, "out/weights": b"new"}


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("exists", [False, True])
def test_a_failure_leaves_everything_as_it_was(tmp_path, failure, exists):
    if exists:
        (tmp_path / "file").write_bytes(b"old")
        (tmp_path / "folder").mkdir()
    before = tree(tmp_path)
    with pytest.raises(failure):
        write_file(tmp_path / "file", failure)
    with pytest.raises(failure):
        write_folder(tmp_path / "folder", failure)
    assert tree(tmp_path) == before


@pytest.mark.parametrize("write", [write_file, write_folder])
def test_a_full_disk_is_blamed_on_the_target_but_other_errors_are_not(tmp_path, write):
    with pytest.raises(OSError, match=r"No space.*out'$"):
        write(tmp_path / "out", OSError(errno.ENOSPC, "No space"))
    with pytest.raises(OSError, match=r"Bad read$"):
        write(tmp_path / "out", OSError(errno.EIO, "Bad read"))


@pytest.mark.usefixtures("umask")
def test_permissions_follow_the_umask_or_what_was_there(tmp_path):
    write_file(tmp_path / "file")
    write_folder(tmp_path / "folder")
    assert (mode(tmp_path / "file"), mode(tmp_path / "folder")) == (0o640, 0o750)

    (tmp_path / "file").chmod(0o600)
    (tmp_path / "private").mkdir(0o700)
    write_file(tmp_path / "file")
    write_folder(tmp_path / "private")
    assert (mode(tmp_path / "file"), mode(tmp_path / "private")) == (0o600, 0o700)


@pytest.mark.usefixtures("umask")
def test_a_link_to_a_blob_is_never_written_through(tmp_path):
    blob, link = tmp_path / "blob", tmp_path / "model.gguf"
    blob.write_bytes(b"cached")
    blob.chmod(0o444)
    link.symlink_to(blob)
    assert_refused(replacing_folder, link, "is a file")
    write_file(link)
    assert tree(tmp_path) == {"blob": b"cached", "model.gguf": b"new"}
    assert mode(link) == 0o640


def test_a_broken_link_is_never_written_through(tmp_path):
    link = tmp_path / "out"
    link.symlink_to(tmp_path / "blob")
    assert_refused(replacing_folder, link, "broken link")
    write_file(link)
    assert tree(tmp_path) == {"out": b"new"}


def test_a_link_to_an_empty_folder_still_leads_to_the_result(tmp_path):
    (tmp_path / "big disk").mkdir()
    (tmp_path / "out").symlink_to("big disk")
    write_folder(tmp_path / "out")
    assert (tmp_path / "out").is_symlink()
    assert tree(tmp_path / "big disk") == {"weights": b"new"}


def test_a_bad_target_is_refused_before_any_work(tmp_path, monkeypatch):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/.hidden").touch()
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    before = tree(tmp_path)
    monkeypatch.chdir(tmp_path / "empty")
    assert_refused(replacing_folder, tmp_path / "full", "not empty")
    assert_refused(replacing_folder, tmp_path / "file", "is a file")
    assert_refused(replacing_folder, tmp_path / "file/out", "Not a directory")
    assert_refused(replacing_folder, ".", "current folder")
    assert_refused(replacing_file, tmp_path / "empty", "is a folder")
    assert_refused(replacing_file, tmp_path / "pipe", "pipe or socket")
    assert_refused(replacing_file, tmp_path / "absent/out", "No such file")
    assert_refused(replacing_file, tmp_path / ("x" * 300), "too long")
    assert_refused(replacing_folder, tmp_path / ("x" * 300), "too long")
    assert tree(tmp_path) == before


def test_a_folder_that_fills_meanwhile_is_kept(tmp_path):
    target = tmp_path / "out"
    with pytest.raises(OSError, match="not empty"), replacing_folder(target):
        write_folder(target)
    assert tree(tmp_path) == {"out": None, "out/weights": b"new"}


def test_missing_parents_of_a_folder_are_made(tmp_path):
    write_folder(tmp_path / "a/b")
    assert tree(tmp_path) == {"a": None, "a/b": None, "a/b/weights": b"new"}


def test_the_longest_name(tmp_path):
    write_file(tmp_path / ("x" * 255))
    assert tree(tmp_path) == {"x" * 255: b"new"}


def test_a_change_of_directory_does_not_move_the_target(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with replacing_file("out") as temporary:
        monkeypatch.chdir("elsewhere")
        temporary.write_bytes(b"new")
    assert tree(tmp_path) == {"elsewhere": None, "out": b"new"}


# Imports the one package that it needs, and so not torch.
WRITER = """
import sys
sys.path.insert(0, sys.argv[1])
from _base.files import replacing_file, replacing_folder

with replacing_file("file") as file, replacing_folder("folder") as folder:
    file.write_bytes(b"theirs")
    (folder / "weights").write_bytes(b"theirs")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def writer(tmp_path):
    """Another process, half-way through a file and a folder. It finishes when its input ends."""
    command = [sys.executable, "-c", WRITER, Path(disk_cache.__file__).parents[1]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        assert process.stdout.readline()
        assert len(list(tmp_path.glob("*.partial"))) == 2
        yield process


def age(folder, days):
    then = time.time() - days * 24 * 3600
    for path in folder.rglob("*"):
        os.utime(path, (then, then))


@pytest.mark.parametrize("write", [write_file, write_folder])
def test_the_next_save_removes_what_a_killed_one_left(tmp_path, writer, write):
    writer.kill()
    writer.wait()
    write(tmp_path / "other")
    assert os.listdir(tmp_path) == ["other"]


def test_a_live_save_is_left_alone_however_old(tmp_path, writer):
    age(tmp_path, 30)
    write_file(tmp_path / "file")
    writer.stdin.close()
    assert writer.wait() == 0
    assert tree(tmp_path) == {"file": b"theirs", "folder": None, "folder/weights": b"theirs"}


def test_so_is_one_in_this_process(tmp_path):
    with replacing_file(tmp_path / "file") as temporary:
        temporary.write_bytes(b"last")
        write_file(tmp_path / "file")
    assert tree(tmp_path) == {"file": b"last"}


@pytest.mark.parametrize("lock", [None, b"torch-metalq on another machine"])
def test_a_writer_whose_death_cannot_be_seen_is_given_a_week(tmp_path, lock):
    unrelated = {"out.partial", ".out.partial", ".notes.0123456789ab.partial"}
    partial = tmp_path / ".out.0123456789ab.partial"
    for name in (*unrelated, partial.name):
        (tmp_path / name).touch()
    if lock:
        Path(f"{partial}.lock").write_bytes(lock)
    age(tmp_path, 6)
    write_file(tmp_path / "out")
    assert partial.exists()
    age(tmp_path, 8)
    write_file(tmp_path / "out")
    assert set(os.listdir(tmp_path)) == {"out", *unrelated}


def test_an_error_about_a_file_in_the_folder_has_its_final_name(tmp_path):
    with (
        pytest.raises(FileNotFoundError) as caught,
        replacing_folder(tmp_path / "out") as temporary,
    ):
        (temporary / "absent" / "weights").touch()
    assert caught.value.filename == str(tmp_path / "out/absent/weights")


def test_clearing_the_cache_spares_what_it_did_not_write(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_METALQ_CACHE", str(tmp_path))
    disk_cache.store("section", "key", b"value")
    (tmp_path / "section/notes").write_bytes(b"mine")
    disk_cache.clear("section")
    assert tree(tmp_path) == {"section": None, "section/notes": b"mine"}
