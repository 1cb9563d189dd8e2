"""The README's Python runs, and draws no warning of deprecation."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import torch_metalq as mq
from tests.support.models import CACHE, SMOLLM2, tiny_model

README = Path(__file__).parents[2] / "README.md"
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "hidden_size": 128}


@pytest.mark.slow
def test_the_python_blocks_run_on_a_tiny_model(tmp_path):
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", README.read_text("utf-8"))
    code = "\n".join(blocks)
    assert "torch_metalq" in code

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    model = tiny_model("granitemoe", vocab_size=len(tokenizer), num_local_experts=4, **HEADS)
    model.save_pretrained(tmp_path / "tiny")
    tokenizer.save_pretrained(tmp_path / "tiny")
    # Any name on the Hub becomes that model, and so does a GGUF that the code does not write.
    code = re.sub(r'"[\w.-]+/[\w.-]+"', '"tiny"', code).replace('"mps"', '"cpu"')
    for name in set(re.findall(r'load_gguf\("(.+?)"', code)):
        if not re.search(rf'save_gguf\(.*"{re.escape(name)}"', code):
            mq.save_gguf(model, tokenizer, tmp_path / name)
    # The README is written for the newest transformers.
    code = re.sub(r"\bcache=", f"{CACHE}=", code)

    errors = ["-Werror::FutureWarning", "-Werror::DeprecationWarning"]
    result = subprocess.run(
        [sys.executable, *errors, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.filterwarnings("error::FutureWarning", "error::DeprecationWarning")
@pytest.mark.parametrize("loop", [None, "lean"])
def test_a_quantized_cache_under_this_releases_keyword_draws_no_warning(loop):
    model = tiny_model(eos_token_id=None, **HEADS)
    mq.quantize_model(model)
    mq.fuse(model)
    cache, ids = mq.QuantKVCache(model), torch.arange(3, 9)[None]
    settings = {CACHE: cache, "custom_generate": loop and mq.lean_generate}
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, **settings)
    assert cache.get_seq_length() == 8
