"""All that Shardwise knows of particular model types and of their configurations' keys.

Nothing else may name a type, but for the converter's tables of other frameworks' formats.
"""

import re

TRAINING_MODE = {
    "rwkv": "in eval mode, its first forward pass rescales its weights in place",
}
"""Types with no dropout that must run in training mode. All others run in eval mode."""

NEED_NO_MASK = (
    "gemma2",
    "gpt_oss",
    "granitemoe",
    "llama",
    "mistral",
    "mixtral",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)
"""For `attn_implementation="shardwise"`, which runs no trial. These hand their mask to the
attention function unread, with the window that it stands for, so it can be left out. Others may
add it to scores of their own, and always get one."""

NO_LORA = dict.fromkeys(("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"), "out_proj")
"""Their optional kernels read this layer's weight directly, so PEFT refuses an adapter on it."""

TOWER = re.compile(r"vision|visual|image|audio|speech|vq")
"""The sub-configurations of a wrapper whose modules never see text."""

RANDOM_IN_TRAINING = re.compile(r"dropout|pdrop|layerdrop|jitter")
NO_DECAY = re.compile(r"bias|norm|A_log", re.IGNORECASE)
"""Parameters that are offsets or scales, even where they have several dimensions."""

# The spellings of one setting, the usual one first.
HIDDEN_SIZE = ("hidden_size", "d_model", "n_embd", "emb_dim", "embedding_dim", "hidden_size_global")
HEADS = ("decoder_attention_heads", "num_attention_heads", "num_heads")
KV_HEADS = ("num_key_value_heads", "num_kv_heads", "kv_n_heads")
TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk")
EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
POSITIONS = ("max_position_embeddings", "original_max_position_embeddings", "n_positions")

# How a configuration speaks of its layers.
LAYER_COUNT = re.compile(
    r"(num|n)_((hidden|decoder|encoder|input|output|recurrent)_)?(layers?|blocks)(_per_stack)?"
    r"|(decoder|encoder)_layers|depth"
)
FIRST_LAYERS = (
    "first_k_dense_replace",
    "loop_layer_index_end",
    "loop_layer_index_start",
    "max_window_layers",
    "n_layers_per_attn_res_block",
    "moe_layer_start_index",
    "num_dense_blocks",
    "num_dense_layers",
)
"""Each counts the leading layers that are of one kind."""
LAST_LAYERS = ("num_kv_shared_layers",)
LAYER_INDICES = (
    "attn_layer_indices",
    "cross_attention_layers",
    "full_attn_idxs",
    "hybrid_layer_ids",
    "index_layers",
    "local_layer_ids",
    "mlp_only_layers",
    "moe_layers",
)
LAYER_SOURCES = ("kv_source_layers",)
"""For each layer, the index of the one that it reads from."""
LAYER_NUMBERS = ("ple_layer_ids",)
"""Like indices, but counted from 1."""
BOUNDS = ("time_step_limit",)
"""Pairs, which say nothing of layers even in a model that has two."""

SMALL_SIZES = (
    # Kept: they count things, or say how often one recurs.
    (r".*(pattern|interval|period|offset|_step|seed|ngram_size|patch_size)", None),
    (r".*(kernel|conv1d_width|merge_size|group_size|channels?_size|image_size).*", None),
    (r"max_.*|.*num_buckets|dim_model_base|type_vocab_size|chunk_size_(feed|lm).*", None),
    # Reaches, budgets and thresholds, short enough to bite in documents of 20 tokens.
    (r"local_attention", 10),
    (r".*window.*|attention_chunk_size|floor_scale|log_scaling_n_floor|rel_extent", 5),
    (r"index_topk|indexer_budget|index_pool_size", 8),
    (r"index_(topk_blocks|block_size|compression|num_local_tokens|num_sink_tokens)", 2),
    (r".*chunk_(size|length)|.*compress(ed)?_(ratio|.*attention)", 4),
    (r"block_size|hc_sinkhorn_iters|split_ngram_parts|heads_per_ngram|o_groups", 2),
    (r"num_random_blocks", 1),
    # Widths.
    (r"rotary_dim|.*(d_state|state_size)|block_multiple_of|.*multiple_of|make_.*", 4),
    (r".*vocab(_size_base)?|(shape|pronunciation|audio)_vocab_size", 53),
    (r".*rank", 12),
    (r"codebook_size", 16),
    (r"base_channels", 32),
    (r"(mamba_)?n_?groups|index_num_heads", 2),
)
"""The most that a key's value may be in a shrunken model. The first pattern that fits decides."""
HEAD_SIZE = re.compile(r".*(head_dim|head_size|d_head|headdim)|kv_channels|dim_head|d_rel")
DOUBLE_HEAD_SIZE = ("index_head_dim", "indexer_head_dim", "qk_head_dim", "attention_head_dim")
"""A rotated part and a plain one, or the heads of two hidden states."""
WIDTH = re.compile(r".*(_size|_dim|_width|_size_mlp|_per_layer_input)|d_inner|n_inner|dff|dim_ff")
DOUBLE_WIDTH = ("attention_hidden_size", "encoder_cross_output_size")
"""Of two hidden states side by side."""
HEAD_COUNT = re.compile(r".*heads(_per_layer)?|n_head|num_query_groups")
KV_HEAD_COUNT = re.compile(r".*(key|kv_).*")
NORM_EPSILON = re.compile(r".*norm_eps(ilon)?")
SOFT_CAP = re.compile(r".*(softcapping|soft_cap|swiglu_limit|clip_qkv)")
STATE_SPACE_HEADS = (
    ("mamba_n_heads", "mamba_d_head", "mamba_expand"),
    ("n_mamba_heads", "mamba_headdim", "mamba_expand"),
    ("mamba_num_heads", "mamba_head_dim", "expand"),
    ("num_heads", "head_dim", "expand"),
)
"""Heads times their width must be the last key's multiple of the hidden size."""
FEWER_EXPERTS = {"n_group": 2, "num_expert_group": 2, "topk_group": 1, "zero_expert_num": 2}
"""What goes with six experts, two a token."""
SQUARE_OF_EXPERTS = frozenset({"keep_window_size"})
"""It marks a model that finds an expert by row and column, so that their number is a square."""
