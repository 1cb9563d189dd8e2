"""The head as a module: one more decoder layer, behind a projection of two vectors into one."""

import copy
import re
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn

from ..._base.text import format_names
from ..._formats import FORMATS, check_encodable, decode, encode
from ..._formats.recipes import fitting_format
from ..._quantize.patch import adopt_packed, reserve_packed
from ..._quantize.plan import quiet_plan
from ..._quantize.survey import packed_formats

# By key in a `Head`: the tensor, and its format if it is packed.
Weights = dict[str, tuple[Tensor, str | None]]

LAYER = "model.layers.0."
_COUNTS = ("num_mtp_layers", "mtp_num_hidden_layers", "num_nextn_predict_layers")
# The matrix that every head has, in checkpoints and GGUF files.
_PROJECTIONS = ("mtp.fc.weight", ".eh_proj.weight")
_MODEL_TYPES = (
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
    *("glm4_moe", "glm4_moe_lite", "deepseek_v3"),
)
# What makes the first layer of any of those one with attention, and with experts if it has any.
_LAYER_KIND = {
    "layer_types": ["full_attention"],
    "mlp_layer_types": ["sparse"],
    "first_k_dense_replace": 0,
    "mlp_only_layers": [],
    "decoder_sparse_step": 1,
}
# No importance is collected for a head, and without it fewer bits would spoil its drafts.
_FEWEST_BITS, _SMALLEST = 3, FORMATS["q4_k"]


def can_run(config: Any) -> bool:
    """Whether the head of a model with this config is a `Head`."""
    return config.get_text_config().model_type in _MODEL_TYPES


def refuse_family(model_type: str) -> NoReturn:
    raise ValueError(
        f"torch-metalq cannot read the MTP head of a {model_type} model, only those of "
        f"{', '.join(_MODEL_TYPES)}"
    )


def head_config(config: Any) -> Any:
    """From a model's, that of a model which has just the head's layer."""
    own = copy.deepcopy(config.get_text_config())
    vars(own).pop("quantization_config", None)
    own.num_hidden_layers = 1
    own.update({name: copy.copy(kind) for name, kind in _LAYER_KIND.items() if hasattr(own, name)})
    return own


class Head(nn.Module):
    """It borrows the model's token table and output matrix, and so holds neither.

    transformers' `MtpModel` computes the same, but has no way to build a hybrid model's layer.
    """

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        """With its parameters on meta. `config` is from `head_config`."""
        super().__init__()
        self.config, size = config, config.hidden_size
        with torch.device("meta"):
            # The model's own code then makes the masks and the rotary angles.
            self.model = transformers.AutoModel.from_config(config, dtype=dtype)
            self.model.embed_tokens = None
            self.enorm, self.hnorm = (copy.deepcopy(self.model.norm) for _ in range(2))
            self.eh_proj = nn.Linear(2 * size, size, bias=False, dtype=dtype)
        with torch.device("cpu"):
            self.model.rotary_emb = type(self.model.rotary_emb)(config)

    def forward(self, embeddings: Tensor, hidden: Tensor, **arguments: Any) -> Tensor:
        """From tokens' embeddings and the last hidden states before them, the tokens' own states.

        `arguments` are those of the model's decoder.
        """
        joined = torch.cat([self.enorm(embeddings), self.hnorm(hidden)], dim=-1)
        outputs = self.model(inputs_embeds=self.eh_proj(joined), return_dict=True, **arguments)
        states: Tensor = outputs.last_hidden_state
        return states

    def weights(self) -> Weights:
        formats = packed_formats(self)
        return {key: (tensor, formats.get(key)) for key, tensor in self.state_dict().items()}


def most_head_bytes(config: Any, tensor_names: Iterable[str] | None) -> int:
    """With 8 bits for its matrices, or zero if the checkpoint has none.

    A config may count a head that was dropped, or omit one, so it decides only if no names can.
    """
    if tensor_names is None:
        has_head = any(getattr(config.get_text_config(), name, None) for name in _COUNTS)
    else:
        has_head = any(name.endswith(_PROJECTIONS) for name in tensor_names)
    if not (can_run(config) and has_head):
        return 0
    head = Head(head_config(config), torch.float32)
    return quiet_plan(head, "q8_0", (), None).bytes_after


def build_head(config: Any, dtype: torch.dtype, weights: Weights) -> Head:
    """`config` is from `head_config`."""
    head = Head(config, dtype)
    formats = reserve_packed(head, {key: name for key, (_, name) in weights.items() if name})
    empties = head.state_dict()
    if missing := [key for key in empties if key not in weights]:
        raise ValueError(f"the MTP head lacks {format_names(missing)}")
    if others := [key for key in weights if key not in empties]:
        raise ValueError(f"nothing in the MTP head takes {format_names(others)}")
    for key, empty in empties.items():
        value = weights[key][0]
        if value.shape != empty.shape or value.is_floating_point() != empty.is_floating_point():
            raise ValueError(
                f"the MTP head's {key} should be {empty.dtype} {list(empty.shape)}, "
                f"but is {value.dtype} {list(value.shape)}"
            )
    head.load_state_dict({k: weights[k][0].to(e.dtype) for k, e in empties.items()}, assign=True)
    adopt_packed(head, formats, dict.fromkeys(formats, dtype))
    return head.requires_grad_(False).eval()


def packed_like(model: Any, weights: Weights) -> Weights:
    """Each matrix of 16 bits or more gets the format of the model's last one of that name."""
    wanted = {
        re.sub(r"^layers\.\d+\.", LAYER, key).replace(".base_layer.", "."): FORMATS[name]
        for key, name in packed_formats(model.get_decoder()).items()
    }
    if output := wanted.get(f"{LAYER}self_attn.o_proj.weight"):
        wanted["eh_proj.weight"] = output
    packed = dict(weights)
    for key in wanted.keys() & weights.keys():
        (values, own), format = weights[key], wanted[key]
        if own and FORMATS[own].block_size > 1:
            continue
        values = values.cpu()
        if own:
            values = decode(values.flatten(0, -2), FORMATS[own]).unflatten(0, values.shape[:-1])
        format = format if format.bits_per_weight >= _FEWEST_BITS else _SMALLEST
        if values.dim() > 1 and (fitting := fitting_format(format, values.shape[-1])):
            check_encodable(values, fitting, f"the MTP head's {key}")
            packed[key] = encode(values, fitting), fitting.name
    return packed
