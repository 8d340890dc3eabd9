"""What Shardwise needs to know about a family of transformers models.

Names are those that transformers gives parameters and modules in memory.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardwise.errors import UsageError
from shardwise.layout import Placement, Segment, Shard

Config = Mapping[str, Any]
"""The contents of `config.json`, or a transformers config's `to_dict()`."""

Table = dict[str, Placement]
"""From name patterns to placements on one mesh axis. What no pattern matches is replicated."""


@dataclass(frozen=True)
class Sizes:
    layers: int
    hidden: int
    vocabulary: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    experts: int = 0
    expert_width: int = 0
    top_k: int = 0

    @property
    def query_rows(self) -> Segment:
        """Cut between KV groups, so that a query head stays with its key and value."""
        return Segment(self.heads * self.head_size, self.heads // self.kv_heads * self.head_size)

    @property
    def kv_rows(self) -> Segment:
        return Segment(self.kv_heads * self.head_size, self.head_size)


@dataclass(frozen=True)
class Experts:
    """A family's mixture-of-experts block. Dimension 0 of its weights counts the experts."""

    module: str = "mlp.experts"
    router: str = "mlp.gate"
    width_key: str = "intermediate_size"
    gate_up: str = "gate_up_proj"
    down: str = "down_proj"

    def width_table(self, sizes: Sizes) -> Table:
        """How to split each expert's width, by the parameter's name within the module."""
        half = Segment(sizes.expert_width)
        return {self.gate_up: Shard(1, segments=[half, half]), self.down: Shard(2)}


@dataclass(frozen=True)
class Projection:
    block: str
    """attention, mlp or experts."""
    name: str
    """Such as `q_proj`."""
    path: str
    """From the layer to the module, or for experts to the parameter: `self_attn.q_proj`."""


@dataclass(frozen=True)
class Family:
    model_type: str
    blocks: tuple[Callable[[Sizes], Table], ...]
    experts: Experts | None = None
    logits_divisor_key: str | None = None

    # Modules, from the root of the causal language model.
    decoder: str = "model"
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    rotary: str = "model.rotary_emb"
    head: str = "lm_head"
    # Modules within a layer.
    attention: str = "self_attn"
    layer_norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")

    def sizes(self, config: Config) -> Sizes:
        hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
        kv_heads = config.get("num_key_value_heads") or heads
        if heads % kv_heads:
            raise UsageError(
                f"num_attention_heads={heads} must be a multiple of num_key_value_heads={kv_heads}."
            )
        moe = {}
        if self.experts:
            moe = {
                "experts": _size(config, "num_local_experts", "num_experts"),
                "expert_width": _size(config, self.experts.width_key),
                "top_k": _size(config, "num_experts_per_tok"),
            }
        return Sizes(
            layers=_size(config, "num_hidden_layers"),
            hidden=hidden,
            vocabulary=_size(config, "vocab_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=config.get("head_dim") or hidden // heads,
            mlp_width=_size(config, "intermediate_size"),
            **moe,
        )

    def table(self, config: Config) -> Table:
        """The tensor-parallel placements of every parameter but the experts'."""
        sizes = self.sizes(config)
        table: Table = {"embed_tokens.weight": Shard(0), f"{self.head}.weight": Shard(0)}
        for block in self.blocks:
            table |= block(sizes)
        return table

    def projection(self, parameter: str) -> Projection | None:
        """What a parameter is, if it is the matrix of an attention, MLP or expert projection."""
        if not parameter.startswith(f"{self.layers}."):
            return None
        _layer, _, within = parameter.removeprefix(f"{self.layers}.").partition(".")
        module, _, attribute = within.rpartition(".")
        if self.experts and module == self.experts.module:
            return Projection("experts", attribute, within)
        if attribute == "weight" and module.endswith("_proj"):
            block, _, name = module.rpartition(".")
            return Projection("attention" if block == self.attention else "mlp", name, module)
        return None

    def logits_divisor(self, config: Config) -> float:
        """What the model divides its head's output by."""
        return float(config.get(self.logits_divisor_key, 1.0)) if self.logits_divisor_key else 1.0


def _size(config: Config, *spellings: str) -> int:
    value = next((config[key] for key in spellings if config.get(key) is not None), None)
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise UsageError(
            f"The model's configuration gives {spellings[0]}={value!r}, "
            "but it must be a whole number, at least 1."
        )
    return value
