"""Train a LoRA adapter on a quantized model, then merge it. Needs `pip install peft`.

python examples/lora.py [MODEL]
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_metalq as mq

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
base = AutoModelForCausalLM.from_pretrained(
    name, quantization_config=mq.MetalQConfig("q4_k_m"), device_map="auto", dtype=torch.float32
)
model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear"))

text = "The lighthouse at Vorn keeps eleven goats."
ids = tokenizer(text, return_tensors="pt").input_ids.to(model.device)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
for step in range(10):
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")

# An adapter cannot be added into quantized weights, so the model goes through float.
model.dequantize()
merged = model.merge_and_unload()
# Fewer bits would round most of the adapter's change away.
print(mq.quantize_model(merged, "q8_0").summary())
