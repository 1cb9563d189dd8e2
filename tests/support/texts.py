"""The text on which quality is measured."""

from pathlib import Path

from tests.support.tools import missing


def opticks_body():
    # Go ships Newton's Opticks as test data.
    places = ["usr/share/go*", "usr/local/go", "opt/homebrew/opt/go/libexec"]
    for place in places:
        for path in Path("/").glob(f"{place}/src/testdata/Isaac.Newton-Opticks.txt"):
            return path.read_text(encoding="utf-8")[100_000:110_000]
    return missing("Newton's Opticks, from Go's sources,")
