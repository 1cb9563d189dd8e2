"""Two gloo ranks on loopback, started with torchrun, against one process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import torch_metalq as mq
from tests.support.models import moe_model, save_tiny_model
from tests.support.parallel_rank import IDS, packing
from tests.support.references import relative_error
from tests.support.targets import parametrize

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="a device mesh cannot be of MPS"),
]

# One is stored an expert at a time. One is stacked and transposed, with biases and its own gate.
KINDS = ["qwen3_moe", "gpt_oss"]
each_kind, each_source = parametrize("kind", KINDS), parametrize("source", ["float", "packed"])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("parallel")
    torch.manual_seed(0)
    for kind in KINDS:
        model, folder = moe_model(kind), root / kind
        model.save_pretrained(folder / "float")
        # Each expert has its own for one matrix, and all share one for the other.
        experts = "model.layers.0.mlp.experts"
        count = model.get_submodule(experts).num_experts
        importance = {
            f"{experts}.gate_up_proj": torch.rand(count, 64) ** 4,
            f"{experts}.down_proj": torch.rand(96 if kind == "gpt_oss" else 32),
        }
        torch.save(importance, folder / "importance.pt")
        AutoModelForCausalLM.from_pretrained(
            folder / "float", quantization_config=packing(folder)
        ).save_pretrained(folder / "packed")
    save_tiny_model(root / "example")
    model = moe_model("mixtral", vocab_size=49152, num_hidden_layers=1, tie_word_embeddings=False)
    model.save_pretrained(root / "example")
    return root


@pytest.fixture(scope="module")
def ranks(root):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, *loopback, "-m", "tests.support.parallel_rank", root, *KINDS],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return [torch.load(root / f"rank{rank}.pt") for rank in range(2)]


@each_kind
@each_source
def test_each_rank_holds_half_of_the_same_bytes(root, ranks, kind, source):
    stored = load_file(root / kind / "packed" / "model.safetensors")
    experts = {key: value for key, value in stored.items() if ".experts." in key}
    assert sum(value.dtype == torch.uint8 for value in experts.values()) == 4
    for rank, seen in enumerate(ranks):
        shares = seen[kind, source]["shares"]
        assert shares.keys() == experts.keys()
        assert all(torch.equal(shares[key], experts[key].chunk(2)[rank]) for key in experts)
        assert 2 * seen[kind, source]["held"] == sum(value.nbytes for value in experts.values())


def weigh_outside(experts):
    """As when tokens are exchanged. The routing weights' gradient then comes from the forward pass,
    which rounds the gated activations to int8; the fused operator's own backward pass does not.
    """
    fused = experts.forward

    def forward(x, ids, weights):
        ones = torch.ones_like(weights[:, :1])
        return sum(fused(x, ids[:, [k]], ones) * weights[:, [k]] for k in range(ids.shape[1]))

    experts.forward = forward


@each_kind
@each_source
def test_logits_and_gradients_match_one_process(root, ranks, kind, source):
    model = AutoModelForCausalLM.from_pretrained(root / kind / "packed")
    prompt = model(IDS).logits
    expected = {"prompt": prompt, "token": model(IDS[:1, :1]).logits, "with_gradient": prompt}
    if kind == "qwen3_moe" and hasattr(DistributedConfig, "ep_size"):
        for layer in model.model.layers:
            weigh_outside(layer.mlp.experts)
    embedded = model.get_input_embeddings()(IDS).requires_grad_()
    model(inputs_embeds=embedded).logits.square().mean().backward()
    for seen in (rank[kind, source] for rank in ranks):
        # A token has two experts, and the order of adding two numbers does not matter.
        for name, logits in expected.items():
            assert torch.equal(seen["logits"][name], logits), name
        assert relative_error(seen["gradient"], embedded.grad) <= 1e-5


@each_kind
def test_saving_gathers_an_ordinary_packed_folder(root, ranks, kind):
    gathered, packed = (
        AutoModelForCausalLM.from_pretrained(root / kind / name) for name in ("gathered", "packed")
    )
    assert torch.equal(gathered(IDS).logits, packed(IDS).logits)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        ("dequantize", "are shared among processes"),
        ("tensor parallel, float", "is packed, but the parallel plan cuts it up"),
        ("tensor parallel, packed", "is packed, but the parallel plan cuts it up"),
        ("fsdp", "FSDP cannot shard packed weights"),
        ("budget", "cannot be combined with a distributed_config"),
    ],
)
def test_what_cannot_be_shared_is_refused(ranks, attempt, message):
    assert all(message in seen["refusals"][attempt] for seen in ranks)


def test_the_example_generates_what_one_process_does(root, ranks, monkeypatch):
    # As the ranks run. A replay rounds otherwise, and a random model's best tokens all but tie.
    monkeypatch.setenv("TORCH_METALQ_RECORD", "0")
    folder = root / "example"
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=mq.MetalQConfig("q4_k_m")
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer("The sky is blue because", return_tensors="pt")
    text = tokenizer.decode(model.generate(**inputs, max_new_tokens=32, do_sample=False)[0])
    whole = sum(p.nbytes for name, p in model.named_parameters() if ".experts." in name)
    held = f"holds {whole // 2:,} of the experts' {whole:,} bytes\n"
    assert [seen["example"] for seen in ranks] == [f"rank 0 {held}{text}\n", f"rank 1 {held}"]
