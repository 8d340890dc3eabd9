"""The supported families, each a short list of the blocks that it is made of."""

from shardwise.errors import UsageError
from shardwise.families.family import Config, Experts, Family, Sizes, Table
from shardwise.layout import Segment, Shard

# A pattern that ends in `.*` covers a weight and its bias, which must split alike. The bias of a
# projection that is split by columns is left out: it is replicated, and added once.


def _attention(sizes: Sizes) -> Table:
    return {
        "self_attn.q_proj.*": Shard(0, segments=[sizes.query_rows]),
        "self_attn.k_proj.*": Shard(0, segments=[sizes.kv_rows]),
        "self_attn.v_proj.*": Shard(0, segments=[sizes.kv_rows]),
        "self_attn.o_proj.weight": Shard(1, segments=[sizes.query_rows]),
    }


def _fused_attention(sizes: Sizes) -> Table:
    qkv = [sizes.query_rows, sizes.kv_rows, sizes.kv_rows]
    return {
        "self_attn.qkv_proj.*": Shard(0, segments=qkv),
        "self_attn.o_proj.weight": Shard(1, segments=[sizes.query_rows]),
    }


def _norms_over_all_heads(sizes: Sizes) -> Table:
    return {
        "self_attn.q_norm.weight": Shard(0, segments=[sizes.query_rows]),
        "self_attn.k_norm.weight": Shard(0, segments=[sizes.kv_rows]),
    }


def _mlp(sizes: Sizes) -> Table:
    return {
        "mlp.gate_proj.*": Shard(0),
        "mlp.up_proj.*": Shard(0),
        "mlp.down_proj.weight": Shard(1),
    }


def _fused_mlp(sizes: Sizes) -> Table:
    half = Segment(sizes.mlp_width)
    return {"mlp.gate_up_proj.*": Shard(0, segments=[half, half]), "mlp.down_proj.weight": Shard(1)}


FAMILIES = {
    family.model_type: family
    for family in (
        Family("llama", (_attention, _mlp)),
        Family("mistral", (_attention, _mlp)),
        Family("qwen2", (_attention, _mlp)),
        Family("qwen3", (_attention, _mlp)),
        Family("phi3", (_fused_attention, _fused_mlp)),
        Family("mixtral", (_attention,), Experts()),
        # Some of its layers may be dense.
        Family("qwen3_moe", (_attention, _mlp), Experts(width_key="moe_intermediate_size")),
        Family("olmoe", (_attention, _norms_over_all_heads), Experts()),
        Family(
            "granitemoe",
            (_attention,),
            Experts(module="block_sparse_moe.experts", router="block_sparse_moe.router"),
            logits_divisor_key="logits_scaling",
        ),
    )
}


def family_of(config: Config) -> Family:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UsageError(
            f"Model type {model_type!r} is not a supported family. "
            f"The families are {', '.join(FAMILIES)}."
        )
    if is_ministral(config):
        raise UsageError(
            "The model's layer_types gives only some of its layers a sliding window, which the "
            "mistral family cannot do: transformers loads it as 'ministral', which is not "
            f"supported. The families are {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def is_ministral(config: Config) -> bool:
    """Whether it says "mistral", but `from_pretrained` builds a class that attends otherwise."""
    kinds = config.get("layer_types") if config.get("model_type") == "mistral" else None
    windowed = config.get("sliding_window", True)
    return bool(windowed) and isinstance(kinds, list) and "full_attention" in kinds
