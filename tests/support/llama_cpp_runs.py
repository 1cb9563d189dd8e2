"""llama.cpp as a reference for what a GGUF file computes."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from tests.support.gguf_fixtures import widen_in_place


@contextmanager
def _opened(path, widen, is_for_head=False):
    """The library, a context on the file, and the size of its vocabulary."""
    api = pytest.importorskip("llama_cpp")
    if widen:
        widen_in_place(path)
    loading = api.llama_model_default_params()
    settings = api.llama_context_default_params()
    if is_for_head:
        loading.load_mtp, settings.ctx_type = True, api.LLAMA_CONTEXT_TYPE_MTP
    model = api.llama_model_load_from_file(bytes(path), loading)
    assert model
    settings.n_threads = settings.n_threads_batch = 1
    settings.type_k = settings.type_v = api.GGML_TYPE_F32
    settings.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = api.llama_init_from_model(model, settings)
    assert context
    yield api, context, api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
    api.llama_free(context)
    api.llama_model_free(model)


def _logits(api, context, *shape):
    return torch.tensor(np.ctypeslib.as_array(api.llama_get_logits(context), shape))


def llama_cpp_logits(path, ids, widen=True):
    """At every position. Unless the file is widened to float32, it rounds the activations."""
    with _opened(path, widen) as (api, context, vocabulary):
        batch = api.llama_batch_init(len(ids), 0, 1)
        batch.n_tokens = len(ids)
        for place, token in enumerate(ids.tolist()):
            batch.token[place], batch.pos[place], batch.logits[place] = token, place, True
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
        assert api.llama_decode(context, batch) == 0
        api.llama_batch_free(batch)
        return _logits(api, context, len(ids), vocabulary)


def llama_cpp_head_logits(path, ids, hidden):
    """Those of the file's MTP head, given each token and a float32 hidden state to go with it."""
    with _opened(path, widen=True, is_for_head=True) as (api, context, vocabulary):
        batch = api.llama_batch_ext_init(context)
        for place, (token, row) in enumerate(zip(ids.tolist(), hidden.numpy(), strict=True)):
            state = api.llama_embd(np.ctypeslib.as_ctypes(row), 1, len(row))
            assert api.llama_batch_ext_add_token(batch, 0, token) == place
            assert api.llama_batch_ext_set_embd_state(batch, place, state)
            assert api.llama_batch_ext_set_pos(batch, place, (api.llama_pos * 4)(*[place] * 4))
            assert api.llama_batch_ext_set_output_logits(batch, place, True)
        assert api.llama_process(context, api.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        api.llama_batch_ext_free(batch)
        return _logits(api, context, len(ids), vocabulary)


def perplexity(logits, ids):
    return torch.nn.functional.cross_entropy(logits[:-1], ids[1:]).exp().item()
