"""Tiny checkpoints with an MTP head, under the names that the released ones use."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.families import with_telling_weights
from tests.support.hybrids import DELTA_NET_KINDS
from tests.support.models import MOE_KINDS, tiny_model

_LATENT = MOE_KINDS["deepseek_v3"] | {"num_experts_per_tok": 2, "first_k_dense_replace": 1}
_GROUPED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SQUARE_STATE = {"linear_key_head_dim": 16}
HEAD_KINDS = {
    **{kind: settings | _SQUARE_STATE for kind, settings in DELTA_NET_KINDS.items()},
    "glm4_moe": _GROUPED | {"use_qk_norm": True},
    "glm4_moe_lite": _LATENT,
    "deepseek_v3": _LATENT,
}
_QWEN_NAMES = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
_OTHER_NAMES = ("eh_proj", "enorm", "hnorm", "shared_head.norm")


def float_model(kind, **settings):
    common = {"tie_word_embeddings": False, "eos_token_id": None, "bos_token_id": None}
    model = with_telling_weights(tiny_model(kind, **HEAD_KINDS[kind] | common | settings))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and "linear_attn" not in name:
            # Qwen's norms begin at zero.
            parameter.data.add_(0.2 * torch.randn(parameter.shape))
        # Packing as bf16 then changes no weight.
        parameter.data.copy_(parameter.bfloat16())
    return model


def save_with_head(kind, folder, **settings):
    """The head's layer is the last of another such model, as transformers itself saves that."""
    torch.manual_seed(0)
    float_model(kind, **settings).save_pretrained(folder)
    model = load_file(folder / "model.safetensors")
    float_model(kind, **settings).save_pretrained(folder / "other")
    other = load_file(folder / "other" / "model.safetensors")
    is_qwen = kind.startswith("qwen")
    layer, start = ("mtp.layers.0.", "mtp.") if is_qwen else ("model.layers.2.",) * 2
    head = {layer + k.partition(".1.")[2]: v for k, v in other.items() if "layers.1." in k}
    norm = next(value for key, value in other.items() if key.endswith("model.norm.weight"))
    projection = (0.15 * torch.randn(len(norm), 2 * len(norm))).bfloat16().float()
    tensors = (projection, norm.flip(0), norm.roll(1), norm)
    for name, tensor in zip(_QWEN_NAMES if is_qwen else _OTHER_NAMES, tensors, strict=True):
        head[f"{start}{name}.weight"] = tensor
    if not is_qwen:
        head[f"{start}embed_tokens.weight"] = model["model.embed_tokens.weight"].clone()
        head[f"{start}shared_head.head.weight"] = model["lm_head.weight"].clone()
    save_file(model | head, folder / "model.safetensors", {"format": "pt"})
    return folder


def make_predictable(folder):
    """Each token then nearly decides the next, in a Qwen model and in its head alike."""
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    next(v for k, v in tensors.items() if k.endswith("embed_tokens.weight")).mul_(64)
    tensors["mtp.fc.weight"].fill_diagonal_(8)
    tensors["mtp.pre_fc_norm_embedding.weight"].zero_()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _qwen_layer(model, tensors):
    layer = type(model.model.layers[-1])(model.config, len(model.model.layers) - 1).double()
    state = {k.partition(".0.")[2]: v for k, v in tensors.items() if k.startswith("mtp.layers.")}
    if experts := range(getattr(model.config, "num_experts", 0)):
        gate, up, down = (
            torch.stack([state.pop(f"mlp.experts.{n}.{part}_proj.weight") for n in experts])
            for part in ("gate", "up", "down")
        )
        state |= {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1)}
        state |= {"mlp.experts.down_proj": down}
    layer.load_state_dict(state)
    return layer


class QwenReference:
    """A checkpoint's model and head in float64, with no cache and none of the package's code."""

    def __init__(self, folder):
        settings = {"dtype": torch.float64, "experts_implementation": "eager"}
        self.model = AutoModelForCausalLM.from_pretrained(folder, **settings)
        self._tensors = {k: v.double() for k, v in load_file(folder / "model.safetensors").items()}
        self._layer = _qwen_layer(self.model, self._tensors)

    def _norm(self, x, name):
        scale = (x.square().mean(-1, keepdim=True) + self.model.config.rms_norm_eps).rsqrt()
        return x * scale * (1 + self._tensors[f"mtp.{name}.weight"])

    @torch.no_grad()
    def states(self, ids, hidden):
        """`ids` is `[1, tokens]`, and `hidden` has the state before each."""
        decoder, count = self.model.model, ids.shape[1]
        embeddings = self._norm(decoder.embed_tokens(ids), "pre_fc_norm_embedding")
        joined = torch.cat([embeddings, self._norm(hidden.double(), "pre_fc_norm_hidden")], -1)
        x = joined @ self._tensors["mtp.fc.weight"].T
        positions = torch.arange(count)[None]
        if "mrope_section" in self.model.config.rope_parameters:
            positions = positions.expand(3, 1, count)
        mask = torch.full((1, 1, count, count), -torch.inf, dtype=torch.float64).triu(1)
        return self._norm(self._layer(x, decoder.rotary_emb(x, positions), mask), "norm")
