"""llama.cpp as a reference for what a GGUF file computes."""

import numpy as np
import pytest
import torch

from tests.support.gguf_fixtures import widen_in_place


def llama_cpp_logits(path, ids, widen=True):
    """At every position. Unless the file is widened to float32, it rounds the activations."""
    api = pytest.importorskip("llama_cpp")
    if widen:
        widen_in_place(path)
    model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
    assert model
    settings = api.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = 1
    settings.type_k = settings.type_v = api.GGML_TYPE_F32
    settings.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = api.llama_init_from_model(model, settings)
    assert context
    batch = api.llama_batch_init(len(ids), 0, 1)
    batch.n_tokens = len(ids)
    for place, token in enumerate(ids.tolist()):
        batch.token[place], batch.pos[place], batch.logits[place] = token, place, True
        batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
    assert api.llama_decode(context, batch) == 0
    shape = len(ids), api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
    logits = torch.tensor(np.ctypeslib.as_array(api.llama_get_logits(context), shape))
    api.llama_batch_free(batch)
    api.llama_free(context)
    api.llama_model_free(model)
    return logits


def perplexity(logits, ids):
    return torch.nn.functional.cross_entropy(logits[:-1], ids[1:]).exp().item()
