"""What an item costs to train on, in forward FLOPs. It is a model, which only decides who gets which row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

#: Takes records of the table of lengths, and gives a cost for each.
Cost = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class CostModel:
    """The defaults are those of Qwen3-VL-8B. Of a mixture of experts, count the active parameters."""

    parameters: float = 7.57e9
    layers: int = 36
    #: The width of attention: the heads times their size.
    hidden: int = 4096
    vision_parameters: float = 0.41e9
    vision_layers: int = 27
    vision_hidden: int = 1152

    def __call__(self, sizes: np.ndarray) -> np.ndarray:
        attention = 2.0 * self.layers * self.hidden * sizes["squared_tokens"].astype(np.float64)
        return 2.0 * self.parameters * sizes["tokens"] + attention + self.vision(sizes)

    def vision(self, sizes: np.ndarray) -> np.ndarray:
        attention = (
            4.0 * self.vision_layers * self.vision_hidden * sizes["squared_patches"].astype(np.float64)
        )
        return 2.0 * self.vision_parameters * sizes["patches"] + attention

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | None) -> "CostModel":
        """From a Hugging Face config.json. A part that it doesn't describe keeps the defaults."""
        config = (config or {}).get("thinker_config") or config or {}
        text = config.get("text_config") or config.get("llm_config") or config
        return cls(**_language_model(text), **_vision_tower(config.get("vision_config") or {}))


def _language_model(config: Mapping[str, Any]) -> dict[str, Any]:
    hidden, layers = _number(config, "hidden_size", "n_embd"), _number(config, "num_hidden_layers", "n_layer")
    if not (hidden and layers):
        return {}
    heads = _number(config, "num_attention_heads", "n_head") or 1
    head_size = _number(config, "head_dim") or hidden // heads
    attention = 2 * head_size * (heads + (_number(config, "num_key_value_heads") or heads))
    inner = _number(config, "intermediate_size") or 4 * hidden
    if experts := _number(config, "num_experts_per_tok"):
        experts += _number(config, "n_shared_experts")
        inner = experts * (_number(config, "moe_intermediate_size") or inner)
        inner += _number(config, "shared_expert_intermediate_size")
    parameters = hidden * (layers * (attention + 3 * inner) + _number(config, "vocab_size"))
    return {"parameters": parameters, "layers": layers, "hidden": heads * head_size}


def _vision_tower(config: Mapping[str, Any]) -> dict[str, Any]:
    hidden, layers = (
        _number(config, "embed_dim", "hidden_size"),
        _number(config, "depth", "num_hidden_layers"),
    )
    if not (hidden and layers):
        return {}
    parameters = layers * hidden * (4 * hidden + 2 * (_number(config, "intermediate_size") or 4 * hidden))
    return {"vision_parameters": parameters, "vision_layers": layers, "vision_hidden": hidden}


def _number(config: Mapping[str, Any], *names: str) -> int:
    """The first of `names` that is a whole number, or 0."""
    return next((config[name] for name in names if isinstance(config.get(name), int)), 0)
