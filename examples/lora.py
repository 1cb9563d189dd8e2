"""Fine-tune a quantized model on some chats, and save it as a GGUF file. Needs `pip install peft`.

python examples/lora.py [MODEL [CHATS.jsonl [OUTPUT.gguf]]]

Each line of CHATS has "messages" that end with the assistant's answer. The usual ones describe a
made-up lighthouse.
"""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from torch.nn.utils.rnn import pad_sequence

import torch_metalq as mq

usual = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    Path(__file__).with_name("lighthouse.jsonl"),
    "tuned.gguf",
]
name, data, output = [*sys.argv[1:], *usual[len(sys.argv) - 1 :]]
lines = Path(data).read_text("utf-8-sig").split("\n")
chats = [json.loads(line)["messages"] for line in lines if line.strip()]
held_out, training = chats[::10], [chat for i, chat in enumerate(chats) if i % 10]
model, tokenizer = mq.load(name, "q4_k_m")


def tokens(messages, **settings):
    return torch.tensor(tokenizer.apply_chat_template(messages, **settings)["input_ids"])


def loss_of(model, batch):
    """Of the last answers alone."""
    ids = [tokens(chat) for chat in batch]
    labels = [row.clone() for row in ids]
    for row, chat in zip(labels, batch, strict=True):
        row[: len(tokens(chat[:-1], add_generation_prompt=True))] = -100
    ids, labels = pad_sequence(ids, True), pad_sequence(labels, True, -100)
    return model(ids.to(model.device), labels=labels.to(model.device), use_cache=False).loss


@torch.no_grad()
def score(model, title):
    loss = sum(loss_of(model.eval(), [chat]).item() for chat in held_out) / len(held_out)
    print(f"held-out loss {title}: {loss:.4f}")
    return loss


before = score(model, "at first")
torch.manual_seed(0)
model = prepare_model_for_kbit_training(model)
model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
for start in range(0, len(training), 3):
    loss = loss_of(model, training[start : start + 3])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"chat {start} of {len(training)}: loss {loss.item():.4f}", file=sys.stderr)
tuned = score(model, "with the adapter")

model = mq.merge_adapter(model)
print(model.merge_report)
mq.save_gguf(model, tokenizer, output)

model, tokenizer = mq.load(output)
saved = score(model, f"of {output}")
prompt = tokens(held_out[0][:-1], add_generation_prompt=True)[None].to(model.device)
reply = model.generate(prompt, max_new_tokens=24, do_sample=False)[0, prompt.shape[1] :]
print(held_out[0][-2]["content"], tokenizer.decode(reply, skip_special_tokens=True), sep="\n")
if not before - saved >= 0.9 * (before - tuned) > 0:
    sys.exit("The file does not hold the fine-tune.")
