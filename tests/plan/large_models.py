"""The published sizes of some models, which is all that a plan needs of them."""

import json


def _dense(kind, vocabulary, hidden, width, layers, heads):
    return {
        "model_type": kind,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
    }


_GPT_OSS = _dense("gpt_oss", 201088, 2880, 2880, 24, 64) | {
    "head_dim": 64,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
}
_DEEPSEEK = _dense("deepseek_v3", 129280, 7168, 18432, 61, 128) | {
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
}
_KIMI = _DEEPSEEK | {
    "vocab_size": 163840,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
LARGE_MODELS = {
    "Mixtral-8x7B": {
        "model_type": "mixtral",
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.02,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "Llama-3-8B": _dense("llama", 128256, 4096, 14336, 32, 32),
    "Llama-3-70B": _dense("llama", 128256, 8192, 28672, 80, 64),
    "Llama-3-405B": _dense("llama", 128256, 16384, 53248, 126, 128),
    "Qwen2.5-32B": _dense("qwen2", 152064, 5120, 27648, 64, 40),
    "gpt-oss-20b": _GPT_OSS,
    "gpt-oss-120b": _GPT_OSS | {"num_hidden_layers": 36, "num_local_experts": 128},
    "DeepSeek-V3": _DEEPSEEK,
    "Kimi-K2": _KIMI,
}
DEVICES = {"Mixtral-8x7B": 16, "Qwen3-30B-A3B": 8, "Llama-3-405B": 1024, "DeepSeek-V3": 1024}


def write_config(folder, name):
    path = folder / name / "config.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(LARGE_MODELS[name]))
    return str(path.parent)
