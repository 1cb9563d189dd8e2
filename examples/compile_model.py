"""Generate with the recorded step, and then with one that torch.compile makes.

python examples/compile_model.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

import torch_metalq as mq

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=mq.MetalQConfig("q8_0"))
model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
mq.fuse(model)

inputs = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
# Only a compile_config asks for compiling. Later calls reuse the step.
compiling = {"cache_implementation": "static", "compile_config": CompileConfig()}
for label, settings in (("recorded", {}), ("compiled", compiling)):
    ids = model.generate(**inputs, max_new_tokens=8, custom_generate=mq.lean_generate, **settings)
    print(f"{label}: {tokenizer.decode(ids[0])!r}")
