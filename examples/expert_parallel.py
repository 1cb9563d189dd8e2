"""Share a model's quantized experts among processes, with transformers' expert parallelism.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py [MODEL]

MODEL is a float model, which is quantized as it loads, or a saved quantized folder. Each process
takes an NVIDIA GPU of its own, or runs on the CPU if there is none.
"""

import os
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import torch_metalq as mq

name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

# Every process holds all of the dense layers, which cannot be cut up once they are quantized.
if hasattr(DistributedConfig, "ep_size"):
    parallel = DistributedConfig(tp_size=ranks, ep_size=ranks, tp_plan={})
else:
    parallel = DistributedConfig(tp_size=ranks, enable_expert_parallel=True)

is_packed = hasattr(AutoConfig.from_pretrained(name), "quantization_config")
packing = {} if is_packed else {"quantization_config": mq.MetalQConfig("q4_k_m")}
model = AutoModelForCausalLM.from_pretrained(name, distributed_config=parallel, **packing)

layers = [module for module in model.modules() if isinstance(module, mq.QuantMoE)]
experts = [parameter for layer in layers for parameter in layer.parameters()]
held, whole = sum(p.to_local().nbytes for p in experts), sum(p.nbytes for p in experts)
sys.stdout.write(f"rank {rank} holds {held:,} of the experts' {whole:,} bytes\n")

# The processes must all choose the same tokens.
tokenizer = AutoTokenizer.from_pretrained(name)
inputs = tokenizer("The sky is blue because", return_tensors="pt").to(model.device)
tokens = model.generate(**inputs, max_new_tokens=32, do_sample=False)
if rank == 0:
    print(tokenizer.decode(tokens[0]))
torch.distributed.destroy_process_group()
