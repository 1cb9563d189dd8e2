"""Traits of a model whose first layers are dense, and whose router chooses experts by group."""

from dataclasses import dataclass
from typing import Any

from gguf import ExpertGatingFuncType

from ..._gguf import GgufError, GgufFile, Metadata
from .traits import Trait, longest_side

SOFTMAX, SIGMOID = int(ExpertGatingFuncType.SOFTMAX), int(ExpertGatingFuncType.SIGMOID)
_DENSE_KEY, _SCORING_KEY = "leading_dense_block_count", "expert_gating_func"
_KEYS = {
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
}


class LeadingDenseLayers(Trait):
    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        count = keys.count(_DENSE_KEY, 0, least=0)
        return {"first_k_dense_replace": min(count, config.num_hidden_layers)}

    def count(self, config: Any, architecture: str) -> int:
        return int(config.first_k_dense_replace)

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        return {_DENSE_KEY: self.count(config, architecture)}


class GroupedExperts(Trait):
    """With shared experts beside them. It follows any `LeadingDenseLayers`."""

    def read(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        weighting = {
            # To llama.cpp, zero means that there is none.
            "routed_scaling_factor": keys.number("expert_weights_scale", 0.0, True) or 1.0,
            "norm_topk_prob": keys.flag("expert_weights_norm", False),
        }
        if getattr(config, "first_k_dense_replace", 0) == config.num_hidden_layers:
            for key in _KEYS.values():
                keys.peek(key)
            return {}
        longest = longest_side(file)
        count = keys.count("expert_count", least=2, most=longest)
        groups = keys.count("expert_group_count", 0, least=0, most=count // 2) or 1
        if count % groups:
            name = keys.name("expert_group_count")
            raise GgufError(f"{name} is {groups}, which does not divide its {count} experts")
        kept = keys.count("expert_group_used_count", most=groups) if groups > 1 else 1
        return {
            **weighting,
            "n_routed_experts": count,
            "n_group": groups,
            "topk_group": kept,
            "num_experts_per_tok": keys.layer_count(
                "expert_used_count", most=count // groups * kept
            ),
            "moe_intermediate_size": keys.layer_count("expert_feed_forward_length", most=longest),
            "n_shared_experts": keys.count("expert_shared_count", most=longest),
        }

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        if not config.n_shared_experts:
            raise ValueError(f"a {architecture} GGUF cannot state n_shared_experts=0")
        return {
            **{key: getattr(config, name) or 1 for name, key in _KEYS.items()},
            "expert_weights_scale": float(config.routed_scaling_factor),
            "expert_weights_norm": bool(config.norm_topk_prob),
        }


@dataclass(frozen=True)
class Scoring(Trait):
    """The function that the model's router in transformers applies to its logits."""

    function: int

    def fit(self, file: GgufFile, keys: Metadata, config: Any) -> dict[str, Any]:
        if (stated := keys.count(_SCORING_KEY, 0, least=0)) not in (0, self.function):
            own = ExpertGatingFuncType(self.function).name.lower()
            raise GgufError(
                f"{keys.name(_SCORING_KEY)} is {stated}, but this model's router in transformers "
                f"takes a {own}, which is {self.function}"
            )
        return {}

    def describe(self, config: Any, architecture: str) -> dict[str, Any]:
        return {_SCORING_KEY: self.function}
