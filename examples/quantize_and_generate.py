"""Quantize a model's weights in place, then use it as any other transformers model.

python examples/quantize_and_generate.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_metalq as mq

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name)

report = mq.quantize_model(model)  # the q4_k_m recipe
print(report.summary())
model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")

messages = [{"role": "user", "content": "Why is the sky blue?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**inputs.to(model.device), max_new_tokens=48)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
