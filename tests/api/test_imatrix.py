import copy
import struct

import gguf
import pytest
import torch
import transformers
from torch import nn

import torch_metalq as mq
from tests.support.imatrix import FOLDER, KINDS, TEXT, WINDOW_TOKENS, WINDOWS, model_of
from tests.support.models import real_tokenizer, tiny_model

FORMS = ["gguf", "dat"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("error")
def test_llama_imatrixs_files_agree_with_our_own_calibration(kind):
    model = model_of(kind)
    ours = mq.calibrate(model, real_tokenizer(), TEXT, windows=WINDOWS, window_tokens=WINDOW_TOKENS)
    if model.config.tie_word_embeddings:
        del ours["lm_head.weight"]
    theirs = mq.read_imatrix(FOLDER / f"{kind}.gguf", model)
    # llama.cpp keeps keys and values in float16.
    torch.testing.assert_close(theirs, ours, rtol=0.03, atol=1e-4)

    # The legacy form has each expert's plain mean, and no count by which to doubt it.
    stored = {
        t.name: torch.tensor(t.data) for t in gguf.GGUFReader(FOLDER / f"{kind}.gguf").tensors
    }
    legacy = mq.read_imatrix(FOLDER / f"{kind}.dat", model.to("meta"))
    assert legacy.keys() >= theirs.keys()
    for name, values in legacy.items():
        if ".experts." not in name:
            torch.testing.assert_close(values, theirs[name])
            continue
        entry = f"blk.{name.split('.')[2]}.ffn_{'down' if 'down' in name else 'up'}_exps.weight"
        sums, counts = stored[f"{entry}.in_sum2"], stored[f"{entry}.counts"]
        chosen = counts[:, 0] > 0
        torch.testing.assert_close(values[chosen], (sums / counts)[chosen])
        assert 0 < chosen.sum() < len(chosen)
        torch.testing.assert_close(values[~chosen].mean(), values[chosen].mean())


def test_quantize_model_takes_the_path():
    model, path = model_of("llama"), FOLDER / "llama.dat"
    twin, plain = copy.deepcopy(model), copy.deepcopy(model)
    mq.quantize_model(twin, "q4_0", importance=mq.read_imatrix(path, twin))
    mq.quantize_model(model, "q4_0", importance=str(path))
    mq.quantize_model(plain, "q4_0")
    assert torch.equal(model.lm_head.packed, twin.lm_head.packed)
    assert not torch.equal(model.lm_head.packed, plain.lm_head.packed)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", FORMS)
def test_so_does_from_pretrained(tmp_path, kind, form):
    model, path = model_of(kind), FOLDER / f"{kind}.{form}"
    model.save_pretrained(tmp_path)
    config = mq.MetalQConfig("q4_0", importance=path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    mq.quantize_model(model, "q4_0", importance=path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_fused_matrix_takes_the_entry_of_any_of_its_parts():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "pad_token_id": 0}
    fused = mq.read_imatrix(FOLDER / "llama.gguf", tiny_model("phi3", **sizes))
    apart = mq.read_imatrix(FOLDER / "llama.gguf", tiny_model("llama", **sizes))
    for whole, part in {"self_attn.qkv": "self_attn.v", "mlp.gate_up": "mlp.gate"}.items():
        name = "model.layers.1.{}_proj.weight"
        assert torch.equal(fused[name.format(whole)], apart[name.format(part)])


@pytest.mark.parametrize("form", FORMS)
def test_another_models_file_is_noticed(form):
    dense, sparse = FOLDER / f"llama.{form}", FOLDER / f"granitemoe.{form}"
    with pytest.raises(ValueError, match=r"32 values for output\.weight, but lm_head needs 64"):
        mq.read_imatrix(dense, tiny_model())
    with pytest.raises(ValueError, match="gate_up_proj needs 4 x 32; was it made for another"):
        mq.read_imatrix(sparse, model_of("granitemoe", num_local_experts=4, vocab_size=8))
    with pytest.raises(ValueError, match=r"nothing in .* matches a matrix of this model"):
        mq.read_imatrix(dense, nn.Sequential(nn.Linear(32, 32)))
    with pytest.warns(UserWarning, match=r"match no matrix: blk\.1\.attn_k\.weight"):
        mq.read_imatrix(dense, model_of("llama", num_hidden_layers=1, vocab_size=8))
    with pytest.warns(UserWarning, match=r"nothing for model\.layers\.2\.self_attn\.q_proj"):
        mq.read_imatrix(dense, model_of("llama", num_hidden_layers=3, vocab_size=8))


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_is_cut_short_is_refused(form, tmp_path):
    data, model = (FOLDER / f"llama.{form}").read_bytes(), model_of("llama", vocab_size=8)
    for length in range(0, len(data) - 64, 53):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"cut\b.*(not an imatrix|cut short)"):
            mq.read_imatrix(tmp_path / "cut", model)


def test_other_files_are_refused(tmp_path):
    model, path = model_of("llama", vocab_size=8), tmp_path / "file"
    with pytest.raises(ValueError, match="is not an imatrix file"):
        mq.read_imatrix(__file__, model)
    path.write_bytes(struct.pack("<ii6siif", 1, 6, b"output", 1, 1, float("nan")))
    with pytest.raises(ValueError, match="NaN or infinite values for output"):
        mq.read_imatrix(path, model)
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 0))
    with pytest.raises(ValueError, match="a GGUF file, but not an imatrix"):
        mq.read_imatrix(path, model)
