"""Tiny random image-text models, saved with their processors' files as the Hub has them.

The files in `fixtures/gguf/vision` were converted from these, so their weights must not change.
"""

import json
import string
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2, "num_hidden_layers": 2, "vocab_size": 288}
TEXT |= {"max_position_embeddings": 1024, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
_FIRST_TOKENS = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}

_QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_QWEN35_TEXT = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "rope_parameters": _QWEN_ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2}
_QWEN_VISION |= {"patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 25}
_QWEN3_TEXT = {"head_dim": 16, "rope_parameters": _QWEN_ROPE | {"mrope_section": [4, 2, 2]}}
_QWEN3_VISION = _QWEN_VISION | {"depth": 3, "deepstack_visual_indexes": [1]}
_QWEN = {
    "marks": {
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
    },
    "picture": "<|vision_start|><|image_pad|><|vision_end|>",
    "preprocessor_config.json": {
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessorFast",
        **{"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2},
        **{"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.6, 0.7]},
        "size": {"shortest_edge": 64 * 8**2, "longest_edge": 16384 * 8**2},
    },
    "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor", "fps": 7},
}

_GEMMA_TEXT = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 24}
_GEMMA_TEXT |= {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA_TEXT |= {"vocab_size_per_layer_input": 288, "final_logit_softcapping": 30.0}
_GEMMA_VISION = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2}
_GEMMA_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
_GEMMA_VISION |= {"patch_size": 4, "position_embedding_size": 96}
_GEMMA = {
    "marks": {
        **{"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"},
        **{"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
        "video_token": "<|video|>",
    },
    "picture": "<|image|>",
    "processor_config.json": {
        "processor_class": "Gemma4Processor",
        "image_processor": {
            "image_processor_type": "Gemma4ImageProcessor",
            **{"patch_size": 4, "image_mean": [0.0] * 3, "image_std": [1.0] * 3},
        },
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor", "num_frames": 7},
    },
}

TOWER = {"hidden_size": 32, "intermediate_size": 64}
TOWER |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_LLAVA = {
    "marks": {"image_token": "<image>"},
    "picture": "<image>",
    "preprocessor_config.json": {
        "image_processor_type": "CLIPImageProcessor",
        **{"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}},
    },
    "processor_config.json": {
        **{"processor_class": "LlavaProcessor", "patch_size": 4, "num_additional_image_tokens": 1},
        "vision_feature_select_strategy": "default",
    },
}

# The model's type, the settings of its two halves, and its processor.
KINDS = {
    "qwen35": ("qwen3_5", _QWEN35_TEXT, _QWEN_VISION, _QWEN),
    "qwen35moe": (
        "qwen3_5_moe",
        _QWEN35_TEXT | _EXPERTS | {"shared_expert_intermediate_size": 96},
        _QWEN_VISION,
        _QWEN,
    ),
    "qwen3vl": ("qwen3_vl", _QWEN3_TEXT, _QWEN3_VISION, _QWEN),
    "qwen3vlmoe": ("qwen3_vl_moe", _QWEN3_TEXT | _EXPERTS, _QWEN3_VISION, _QWEN),
    # As the small models are, and as the large ones are.
    "gemma4": (
        "gemma4",
        _GEMMA_TEXT | {"hidden_size_per_layer_input": 32},
        _GEMMA_VISION | {"use_clipped_linears": True},
        _GEMMA,
    ),
    "gemma4-large": (
        "gemma4",
        _GEMMA_TEXT | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        _GEMMA_VISION | {"standardize": True},
        _GEMMA,
    ),
    "llava": (
        "llava",
        {"model_type": "llama"},
        TOWER | {"model_type": "clip_vision_model"},
        _LLAVA,
    ),
}


def with_a_processor(*kinds):
    """As parameters. In transformers 5.17, Gemma 4's processor imports torchvision."""
    try:
        lacks_gemmas = not transformers.Gemma4Processor
    except ImportError:
        lacks_gemmas = True
    skip = pytest.mark.skipif(lacks_gemmas, reason="Gemma 4's processor needs torchvision")
    return [pytest.param(kind, marks=[skip] if "gemma" in kind else []) for kind in kinds]


def picture(width=72, height=56, seed=0):
    values = np.random.RandomState(seed).randint(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(values).resize((width, height), Image.Resampling.BILINEAR)


def chat_template(mark):
    """Like many a real one, it reads a message only as a list of parts."""
    return (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
        f"{{{{ '{mark}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def byte_tokenizer(marks):
    """Bytes and one merge."""
    special = [*_FIRST_TOKENS.values(), *marks.values()]
    tokens = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "th"]
    # llama.cpp's converter cuts Gemma's table down to about the tokenizer's size.
    tokens += [f"unused{n}" for n in range(len(tokens), 280)]
    model = tokenizers.models.BPE({token: n for n, token in enumerate(tokens)}, [("t", "h")])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, **_FIRST_TOKENS, extra_special_tokens=marks
    )


def fill(model):
    """Exact in bfloat16 and the same under any release. No tensor has a neutral value."""
    random = np.random.RandomState(0)
    for name, tensor in sorted(model.state_dict().items()):
        values = torch.tensor(random.standard_normal(tuple(tensor.shape)))
        if name.endswith(("_min", "_max")):
            values = (1.5 + 0.2 * values) * (-1 if name.endswith("_min") else 1)
        elif "embed_tokens" in name:
            # Or a tied head would only repeat the last token.
            values = 0.03 * values
        else:
            values = 0.2 * values + (tensor.dim() == 1 and not name.endswith("bias"))
        tensor.copy_(values.bfloat16())
    return model.eval()


def image_model(kind):
    """The model, and its tokenizer."""
    model_type, text, vision, files = KINDS[kind]
    tokenizer = byte_tokenizer(files["marks"])
    tokenizer.chat_template = chat_template(files["picture"])
    ids = {f"{name}_id": tokenizer.vocab[mark] for name, mark in files["marks"].items()}
    halves = {"text_config": TEXT | text, "vision_config": dict(vision)}
    config = transformers.AutoConfig.for_model(model_type, **halves, **ids)
    return fill(transformers.AutoModelForImageTextToText.from_config(config)), tokenizer


def only_capitals(model, tokenizer):
    """Such an answer has the same tokens when a chat encodes it again."""
    capitals = tokenizer.convert_tokens_to_ids(list(string.ascii_uppercase))
    model.generation_config.suppress_tokens = sorted({*range(TEXT["vocab_size"])} - {*capitals})
    return model


def save_image_model(kind, folder, template=True):
    model, tokenizer = image_model(kind)
    if not template:
        tokenizer.chat_template = None
    only_capitals(model, tokenizer).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for name, settings in KINDS[kind][-1].items():
        if name.endswith(".json"):
            Path(folder, name).write_text(json.dumps(settings))
    return str(folder)
