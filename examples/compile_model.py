"""Compile a packed model as one graph.

python examples/compile_model.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_metalq as mq

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=mq.MetalQConfig("q8_0"))
model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
compiled = torch.compile(model, fullgraph=True)

ids = tokenizer("The capital of France is", return_tensors="pt").input_ids.to(model.device)
with torch.no_grad():
    for label, run in (("eager", model), ("compiled", compiled)):
        logits = run(ids, use_cache=False).logits
        print(f"{label}: {tokenizer.decode(logits[0, -1].argmax())!r}")
