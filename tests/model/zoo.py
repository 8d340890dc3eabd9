"""Every causal language model of the installed transformers, and one step of it on each layout."""

import copy
import dataclasses
import tempfile
from pathlib import Path

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardwise.data import byte_tokenizer
from shardwise.errors import UsageError
from shardwise.model.configs import brief, quietly
from shardwise.model.reference import random_model
from shardwise.model.structure import within
from shardwise.plan.check import rows_of, take_step
from shardwise.plan.shrink import shrink
from shardwise.train.options import TrainOptions
from shardwise.train.spec import TrainSpec
from shardwise.train.trials.comparison import compare, expected_step
from shardwise.train.trials.trial import tried_spec
from tests import pool

WRAPPERS = ("mistral3", "qwen3_vl")
TYPES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPERS})
LAYOUTS = {
    "one process": {},
    "dp": {"dp": 2},
    "tp": {"tp": 2},
    "ep": {"ep": 2, "dp": 2},
    "pp": {"pp": 2},
    "cp": {"cp": 3},
    "LoRA": {"lora": 3, "tp": 2, "sequence_parallel": True, "recompute": True},
}

_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_QWEN4_EXP = {
    **_INDEXER,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "eos_token_id": 2,
}
_LFM2 = {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20]}
_GEMMA4_MOE = {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 704}
# Where the default configuration does not run, or leaves out a kind of layer that the type has.
_SETTINGS = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "big_bird": {"attention_type": "original_full"},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {
        "attn_config": {"rope_theta": 5e5, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 2048},
    },
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 1, "<image>": 2}},
    "gemma4": {"text_config": {"num_kv_shared_layers": 12}},
    "gemma4_text": {"enable_moe_block": True, "hidden_size_per_layer_input": 0, **_GEMMA4_MOE},
    "granitemoehybrid": {"num_hidden_layers": 4, "layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _QWEN4_EXP},
    "qwen4_exp_text": _QWEN4_EXP,
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
}


def default_config(model_type):
    with quietly():
        config = AutoConfig.for_model(model_type, **copy.deepcopy(_SETTINGS.get(model_type, {})))
    if getattr(config, "is_decoder", None) is False:
        config.is_decoder = True
    return config


def small_spec(config, **layout):
    """As `shardwise check` makes it, but with few heads and experts."""
    options = TrainOptions(batch=3, micro_batch=2, router_loss=0.0, **layout)
    return shrink(tried_spec(config, options, 40), keep_counts=False)


class Judge:
    """Steps on real processes against transformers'. Layouts of one model share its step."""

    def __init__(self, folder):
        self._folder, self._expected = Path(folder), {}

    def wrong_numbers(self, spec):
        folder = self._folder / ("lora" if spec.lora else "full")
        if folder not in self._expected:
            self._expected[folder] = expected_step(spec, rows_of(spec), folder)
        ranks = pool.run(spec.dims.mesh.size, take_step, spec, folder, timeout=120)[0]
        return compare(ranks, self._expected[folder]).wrong


@dataclasses.dataclass
class Row:
    model_type: str
    refusal: str | None = None
    results: dict = dataclasses.field(default_factory=dict)
    """By layout: "yes", "no: cause" for a refusal, or "WRONG: what"."""
    notes: tuple = ()
    packs: bool = False
    split_share: float = 0.0
    """Of the layers' weights, under tp."""


def examine(model_type, layouts=LAYOUTS):
    row = Row(model_type)
    try:
        config = default_config(model_type)
    except Exception as error:
        return Row(
            model_type, f"transformers refuses its own default configuration ({brief(error)})"
        )
    try:
        spec = small_spec(config)
    except UsageError as error:
        return Row(model_type, str(error))
    row.notes, row.packs = spec.findings.notes, spec.paths.packing != "off"
    with tempfile.TemporaryDirectory() as folder:
        judge = Judge(folder)
        for name, layout in layouts.items():
            if "ep" in layout and not spec.structure.experts:
                continue
            try:
                options = dataclasses.replace(spec.options, dp=None, stage_layers=())
                options = dataclasses.replace(options, **layout)
                if spec.survey.has_custom_function:
                    options = dataclasses.replace(options, sequence_parallel=False)
                if options.lora or options.pp > 1 or options.cp > 1:
                    tried_spec(config, options, spec.seq_len)
                small = TrainSpec.of(spec.config, spec.findings, options, spec.seq_len)
                if name == "tp":
                    row.split_share = _split_share(small)
                wrong = judge.wrong_numbers(small)
                row.results[name] = f"WRONG: {wrong[0]}" if wrong else "yes"
            except UsageError as error:
                row.results[name] = f"no: {error}"
            except Exception as error:
                row.results[name] = f"WRONG: {type(error).__name__}: {error}"
    return row


def _split_share(spec):
    in_layers = (n for n in spec.shapes if spec.structure.layer_of(n) is not None)
    sizes = {name: spec.shapes[name].numel() for name in in_layers}
    experts = spec.experts if spec.sizes.splits_expert_width else ()
    split = (size for name, size in sizes.items() if name in spec.table or within(name, experts))
    return sum(split) / sum(sizes.values())


def store_tiny(model_type, folder, dtype=None, **layout):
    """A random checkpoint, written by transformers, with a tokenizer of bytes. It fits `layout`."""

    def widened(key, value):
        if isinstance(value, dict):
            return {inner: widened(str(inner), item) for inner, item in value.items()}
        if "vocab_size" in key and value == small.sizes.vocabulary:
            return 272
        return 271 if "token" in key and value == small.sizes.vocabulary - 1 else value

    small = small_spec(default_config(model_type), **layout)
    with quietly():
        config = type(small.config).from_dict(widened("", small.config.to_dict()))
        random_model(config).to(dtype).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)
