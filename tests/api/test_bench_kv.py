"""`bench kv`: its table and its flags. Speeds are never judged."""

import pytest

from tests.support.command import run

SMALL = ("bench", "kv", "--heads", "4", "--kv-heads", "2", "--head-dim", "32", "--rotate-mb", "1")


def test_the_table(capsys):
    status, out, err = run(capsys, *SMALL, "--tokens", "0", "2000", "--kv-bits", "4")
    assert status == 0, err
    for text in ("read rate", "[16, 32] table", "needs 50%", "SDPA folded", "0 tokens is not"):
        assert text in out
    (ours,) = (line.split() for line in out.splitlines() if "metalq 4,4" in line)
    assert ours[:5] == ["2000", "metalq", "4,4", "160.0", "kB"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--head-dim", "127"], "multiple of 16, up to 256, or is 512; got 127"),
        (["--heads", "12"], "12 query heads cannot share 8"),
        (["--kv-bits", "8,3"], "expected 4 or 8"),
        (["--kv-bits", "8,4,4"], "expected 4 or 8"),
        (["--tokens", "-1"], "0 or more"),
    ],
)
def test_bad_flags_are_named(capsys, flags, message):
    status, out, err = run(capsys, "bench", "kv", *flags)
    assert status != 0
    assert not out
    assert message in err
