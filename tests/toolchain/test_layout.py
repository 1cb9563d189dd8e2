"""The rules that keep the folders of tests what they say they are."""

import ast
import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
# In code or in a string: a private module, attribute or operator of the package.
PRIVATE = re.compile(r"\b(?:torch_metalq|mq|metalq)(?:\.|::)_[A-Za-z]\w*")
TEST_FILE = re.compile(r"\btests\.\w+\.test_\w+")


def mentions(pattern, source):
    """Comments do not count, and `from a import b` counts as `a.b`."""
    tree = ast.parse(source)
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    names = [f"{node.module}.{name.name}" for node in imports for name in node.names]
    return set(pattern.findall("\n".join([ast.unparse(tree), *names])))


def offenders(pattern, paths):
    found = {path.name: mentions(pattern, path.read_text("utf-8")) for path in paths}
    assert found
    return {name: names for name, names in found.items() if names}


def test_the_api_tests_name_nothing_private():
    assert offenders(PRIVATE, TESTS.glob("api/*.py")) == {}


def test_nothing_imports_a_test_file():
    assert offenders(TEST_FILE, set(TESTS.rglob("*.py")) - {Path(__file__)}) == {}


@pytest.mark.parametrize(
    ("pattern", "source"),
    [
        (PRIVATE, "from torch_metalq import fuse, _ops"),
        (PRIVATE, "import torch_metalq._ops"),
        (PRIVATE, "mq._ops.linear"),
        (PRIVATE, "monkeypatch.setattr('torch_metalq._ops.linear', None)"),
        (PRIVATE, "torch.ops.metalq._kv_append"),
        (TEST_FILE, "from tests.api import test_cli"),
    ],
)
def test_each_way_to_break_a_rule_is_seen(pattern, source):
    assert mentions(pattern, source)
