"""One of two ranks for test_expert_parallel.py. It notes what happens, and the test judges it.

The example runs here too, because starting the ranks takes most of the time.
"""

import io
import os
import runpy
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import torch_metalq as mq

IDS = torch.arange(3, 83, 2).view(2, 20)
EXAMPLE = Path(__file__).parents[2] / "examples" / "expert_parallel.py"


def packing(folder):
    importance = torch.load(folder / "importance.pt")
    return mq.MetalQConfig("q4_0", overrides={"experts.down_proj": "q5_0"}, importance=importance)


def experts_alone():
    if hasattr(DistributedConfig, "ep_size"):
        return DistributedConfig(tp_size=2, ep_size=2, tp_plan={})
    return DistributedConfig(tp_size=2, enable_expert_parallel=True)


def load(folder, config=None, parallel=None):
    settings = {"quantization_config": config} if config else {}
    return AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=parallel or experts_alone(), **settings
    )


def observe(model):
    shares = {k: v.to_local() for k, v in model.state_dict().items() if hasattr(v, "to_local")}
    with torch.no_grad():
        logits = {"prompt": model(IDS).logits, "token": model(IDS[:1, :1]).logits}
    # Where transformers can, it then exchanges tokens rather than adding up results.
    embedded = model.get_input_embeddings()(IDS).requires_grad_()
    with_gradient = model(inputs_embeds=embedded).logits
    with_gradient.square().mean().backward()
    return {
        "shares": shares,
        "held": sum(share.untyped_storage().nbytes() for share in shares.values()),
        "logits": logits | {"with_gradient": with_gradient.detach()},
        "gradient": embedded.grad,
    }


def refusal(attempt):
    try:
        attempt()
    except ValueError as error:
        return str(error)
    return "it was accepted"


def main(root, *kinds):
    root, seen = Path(root), {}
    for folder in (root / kind for kind in kinds):
        model = load(folder / "float", packing(folder))
        # As on a GPU, where loading ends with a move.
        seen[folder.name, "float"] = observe(model.to("cpu"))
        model.save_pretrained(folder / "gathered")
        seen[folder.name, "packed"] = observe(load(folder / "packed"))

    attempts = {
        "dequantize": model.dequantize,
        "tensor parallel, float": lambda: load(
            root / kinds[0] / "float", mq.MetalQConfig("q8_0"), DistributedConfig(tp_size=2)
        ),
        "tensor parallel, packed": lambda: load(
            root / kinds[0] / "packed", None, DistributedConfig(tp_size=2)
        ),
        "fsdp": lambda: load(folder / "packed", None, DistributedConfig(fsdp_size=2)),
        "budget": lambda: load(folder / "packed", mq.MetalQConfig(expert_budget="50%")),
    }
    with warnings.catch_warnings(action="ignore"):
        seen["refusals"] = {name: refusal(attempt) for name, attempt in attempts.items()}

    sys.argv = [EXAMPLE.name, str(root / "example")]
    with redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    seen["example"] = printed.getvalue()
    torch.save(seen, root / f"rank{os.environ['RANK']}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
