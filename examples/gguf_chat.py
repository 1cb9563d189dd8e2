"""Ask the chat model in a GGUF file a question. Its weights stay quantized.

python examples/gguf_chat.py MODEL.gguf [QUESTION]
"""

import sys

from transformers import TextStreamer

import torch_metalq as mq

if len(sys.argv) < 2:
    sys.exit(__doc__)
path = sys.argv[1]
question = sys.argv[2] if len(sys.argv) > 2 else "Why is the sky blue?"

model = mq.load_gguf(path)
tokenizer = mq.load_gguf_tokenizer(path)

messages = [{"role": "user", "content": question}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs.to(model.device), max_new_tokens=128, streamer=streamer)
