"""Quantize a mixture-of-experts model while it loads, so that it is never in memory in float.

python examples/mixture_of_experts.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_metalq as mq

name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=mq.MetalQConfig("q4_k_m"))
model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
print(next(module for module in model.modules() if isinstance(module, mq.QuantMoE)))

inputs = tokenizer("The sky is blue because", return_tensors="pt").to(model.device)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=32)[0]))
