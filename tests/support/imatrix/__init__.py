"""Files that llama.cpp's llama-imatrix (build 9222) wrote for two tiny models. To make them again:

python -m tests.support.imatrix LLAMA_CPP_SOURCES LLAMA_CPP_BIN
"""

from pathlib import Path

from tests.support.models import fill_repeatably, tiny_model

FOLDER = Path(__file__).parents[2] / "fixtures" / "imatrix"
TEXT = "A ray of light bends as it passes from air into glass, and blue bends more than red. " * 5
WINDOWS, WINDOW_TOKENS = 2, 32
KINDS = {
    "llama": {"tie_word_embeddings": False},
    "granitemoe": {"num_local_experts": 12, "num_experts_per_tok": 1},
}


def model_of(kind, **settings):
    sizes = {"vocab_size": 49152, "hidden_size": 32, "intermediate_size": 64, "head_dim": 8}
    return fill_repeatably(tiny_model(kind, **sizes | KINDS[kind] | settings))
