"""An architecture takes one file in `_hf/gguf/families`, and no other code names it."""

import ast
import re
import sys
from pathlib import Path

import pytest
import torch

import torch_metalq as mq
from tests.support.gguf_fixtures import altered, fixture, logits_of
from tests.support.models import fill_repeatably, tiny_model
from torch_metalq._gguf import open_gguf
from torch_metalq._hf.gguf import families

PACKAGE, FAMILIES = Path(mq.__file__).parent, Path(families.__file__).parent
# GGUF's name for this kind of tokenizer, whatever the architecture.
TOKENIZER_KIND = '_SENTENCEPIECE, _BYTE_LEVEL = "llama", "gpt2"'

NEW_FAMILY = """
from dataclasses import replace

from ..architecture import Architecture
from ..rope import Rope
from ..splitting import Splitting
from ..traits import DECODER, Trait
from ..weights import Transform


class Dropout(Trait):
    def read(self, file, keys, config):
        return {"attention_dropout": keys.number("dropout")}

    def describe(self, config, architecture):
        return {"dropout": config.attention_dropout}


def double_norms(placement, config):
    transform = Transform(to_model=lambda norm: norm / 2, to_file=lambda norm: norm * 2)
    return replace(placement, transform=transform) if "norm" in placement.key else placement


ROWS = [
    Architecture(
        "xverse",
        "helium",
        (*DECODER, Dropout(), Rope()),
        tensor_names={"input_layernorm": "first_norm"},
        adjust=double_norms,
        splittings=[Splitting(("by-letter",), (".",))],
    )
]
"""


def names_in(text):
    """But for llama.cpp and its tools, and for longer words such as the rope type `llama3`."""
    rows = families.architectures().values()
    names = "|".join(re.escape(name) for row in rows for name in (row.name, row.model_type))
    return re.findall(rf"\b({names})\b(?!\.cpp|-[a-z0-9])", text)


def names_compared(source):
    nodes = ast.walk(ast.parse(source))
    tests = (node for node in nodes if isinstance(node, ast.Compare | ast.MatchValue))
    return names_in("\n".join(map(ast.unparse, tests)))


def found_outside_the_families(find, *patterns):
    rows = set(FAMILIES.glob("*.py")) - {FAMILIES / "__init__.py"}
    paths = {path for pattern in patterns for path in PACKAGE.glob(pattern)} - rows
    assert paths
    found = {path: find(path.read_text("utf-8").replace(TOKENIZER_KIND, "")) for path in paths}
    return {path: names for path, names in found.items() if names}


def test_the_gguf_code_never_mentions_an_architecture():
    assert found_outside_the_families(names_in, "_gguf/*.py", "_hf/gguf/**/*.py") == {}


def test_no_other_code_tests_for_an_architecture():
    assert found_outside_the_families(names_compared, "**/*.py") == {}


@pytest.mark.parametrize(
    "source", ["row.name == 'gemma3'", "kind in ('a', 'gpt_oss')", "match a:\n case 'gpt-oss': 0"]
)
def test_each_way_to_test_for_one_is_seen(source):
    assert names_compared(source)


@pytest.fixture
def new_family(tmp_path, monkeypatch):
    (tmp_path / "new_family.py").write_text(NEW_FAMILY)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    families.architectures.cache_clear()
    yield
    families.architectures.cache_clear()
    sys.modules.pop(f"{families.__name__}.new_family", None)


@pytest.mark.usefixtures("new_family")
def test_one_new_file_adds_an_architecture(tmp_path):
    model, path = fill_repeatably(tiny_model("helium", attention_dropout=0.25)), tmp_path / "a.gguf"
    mq.save_gguf(model, mq.load_gguf_tokenizer(fixture("qwen3")), path)
    norm = model.model.layers[1].input_layernorm.weight
    assert torch.equal(open_gguf(path).read("blk.1.first_norm.weight"), 2 * norm)
    loaded = mq.load_gguf(path, device="cpu")
    assert (loaded.config.model_type, loaded.config.attention_dropout) == ("helium", 0.25)
    assert torch.equal(logits_of(loaded), logits_of(model))

    by_letter = altered("qwen3", tmp_path / "b.gguf", {"tokenizer.ggml.pre": "by-letter"})
    assert mq.load_gguf_tokenizer(by_letter).tokenize(" the") == ["\u0120", "t", "h", "e"]
