"""Meta's Llama releases (read only): `params.json`, and a file for each tensor rank."""

import re
from dataclasses import replace
from pathlib import Path

from shardwise.checkpoint import assets
from shardwise.checkpoint.architecture import (
    EMBEDDING,
    HEAD,
    MAX_LAYERS,
    Architecture,
    llama3_scaling,
)
from shardwise.checkpoint.containers import torch_save
from shardwise.checkpoint.engine.assemble import Search
from shardwise.checkpoint.engine.files import Extent
from shardwise.checkpoint.engine.lazy import LazyTensor
from shardwise.checkpoint.errors import DamagedCheckpoint
from shardwise.checkpoint.model import Degrees, Model, Tensors
from shardwise.checkpoint.settings import Settings, read_json
from shardwise.errors import UsageError

_PARAMS, _CHECKLIST = "params.json", "checklist.chk"
_RANK_FILE = re.compile(r"consolidated\.(\d+)\.pth")
_EMBEDDING, _QUERIES, _GATE = (
    "tok_embeddings.weight",
    "layers.0.attention.wq.weight",
    "layers.0.feed_forward.w1.weight",
)
# Each of a layer's weights: its logical name, and the dimension that the ranks split.
_LAYER = {
    "attention.wq": ("self_attn.q_proj", 0),
    "attention.wk": ("self_attn.k_proj", 0),
    "attention.wv": ("self_attn.v_proj", 0),
    "attention.wo": ("self_attn.o_proj", 1),
    "feed_forward.w1": ("mlp.gate_proj", 0),
    "feed_forward.w3": ("mlp.up_proj", 0),
    "feed_forward.w2": ("mlp.down_proj", 1),
    "attention_norm": ("input_layernorm", None),
    "ffn_norm": ("post_attention_layernorm", None),
}
_KEYS_AND_VALUES = ("k_proj.weight", "v_proj.weight")
_UNSUPPORTED = ("moe", "moe_args", "use_qk_norm", "nope_layer_interval", "quantization_args")
# params.json has no context length, but the releases differ in their rotary base.
_CONTEXT_BY_THETA = {500_000.0: 8192, 1_000_000.0: 16384}
_SCALING_NOTE = (
    "params.json does not give the rotary scaling factor. It is 8, as in Meta's code; the Hugging "
    "Face releases of Llama 3.2 use 32, which `rope_scaling_factor` in params.json selects."
)


def recognizes(path: Path) -> bool:
    return (path / _PARAMS).exists() or any(path.glob("consolidated.*.pth"))


def read(folder: Path) -> Model:
    params = Settings(read_json(Extent.of(folder / _PARAMS)), str(folder / _PARAMS))
    params = params.section("model") if isinstance(params.get("model"), dict) else params
    buffers: dict[str, LazyTensor] = {}
    first = _rank(folder, 0, buffers)
    hidden, heads = params.size("dim"), params.size("n_heads")
    head_size = params.size("head_dim", hidden // heads)
    # The shapes tell the degree, so that a missing last file is noticed too.
    tp = max(1, heads * head_size // _shape(first, _QUERIES, folder)[0])
    architecture = _architecture(params, head_size, tp * _shape(first, _GATE, folder)[0])
    rows, columns = _shape(first, _EMBEDDING, folder)
    embedding_dim = 0 if columns == hidden else 1  # Llama 3 splits rows, and Llama 2 columns.
    rows *= tp if embedding_dim == 0 else 1

    search = Search(architecture.shapes(rows))
    for rank in range(tp):
        described = _describe(architecture, search.sought, rank, tp, embedding_dim)
        search.match(
            described, _rank(folder, rank, buffers) if rank else first, str(folder / _file(rank))
        )
    used = {_file(rank) for rank in range(tp)}
    if stray := sorted({p.name for p in folder.iterdir() if _RANK_FILE.fullmatch(p.name)} - used):
        raise DamagedCheckpoint.because(f"{folder / stray[0]} is past the {tp} ranks of the model")
    files, others = assets.collect(folder, {_PARAMS, _CHECKLIST, *used})
    guessed = architecture.rope_scaling and params.get("rope_scaling_factor") is None
    model = Model("meta", folder, architecture, search.found(), rows, Degrees(tp, etp=tp))
    return replace(
        model.without_interleaving(),
        settings={"meta": params.values},
        assets=files,
        buffers=buffers,
        left_behind=others,
        notes=(_SCALING_NOTE,) if guessed else (),
    )


def _file(rank: int) -> str:
    return f"consolidated.{rank:02d}.pth"


def _rank(folder: Path, rank: int, buffers: dict[str, LazyTensor]) -> Tensors:
    tensors = torch_save.Saved(Extent.of(folder / _file(rank))).state_dict()
    buffers |= {name: tensors.pop(name) for name in list(tensors) if name.endswith("rope.freqs")}
    return tensors


def _shape(tensors: Tensors, name: str, folder: Path) -> tuple[int, ...]:
    if name not in tensors or len(tensors[name].shape) != 2 or 0 in tensors[name].shape:
        raise DamagedCheckpoint.because(f"{folder / _file(0)} lacks the matrix {name}")
    return tensors[name].shape


def _architecture(params: Settings, head_size: int, mlp_width: int) -> Architecture:
    if refused := params.unusual(dict.fromkeys(_UNSUPPORTED)):
        raise UsageError(
            f"{params.label} sets {', '.join(refused)}, but only Llama 1 to 3 are read."
        )
    theta, scaled = params.number("rope_theta", 10000), params.flag("use_scaled_rope")
    context = 131072 if scaled else _CONTEXT_BY_THETA.get(theta, 4096)
    scaling = llama3_scaling(params.number("rope_scaling_factor", 8))
    scaling["high_freq_factor"] = params.number("rope_high_freq_factor", 4)
    return Architecture(
        layers=params.size("n_layers", limit=MAX_LAYERS),
        hidden=params.size("dim"),
        heads=params.size("n_heads"),
        kv_heads=params.size(params.first("n_kv_heads", "n_heads")),
        head_size=head_size,
        mlp_width=mlp_width,
        positions=params.size("max_seq_len", context),
        norm_epsilon=params.number("norm_eps", 1e-5),
        rope_theta=theta,
        rope_interleaved=True,
        rope_scaling=scaling if scaled else None,
        window=params.size("sliding_window", 0),
    ).check(params.label)


def _describe(
    architecture: Architecture, tensors: Tensors, rank: int, tp: int, embedding_dim: int
) -> dict[str, LazyTensor]:
    def share(name: str, dim: int | None) -> LazyTensor:
        # With more ranks than key/value heads, neighbours hold the same head.
        parts = min(tp, architecture.kv_heads) if name.endswith(_KEYS_AND_VALUES) else tp
        if dim is None:
            return tensors[name]
        size = tensors[name].shape[dim] // parts
        return tensors[name].narrow(dim, rank * parts // tp * size, size)

    return {
        _EMBEDDING: share(EMBEDDING, embedding_dim),
        **{
            f"layers.{layer}.{stored}.weight": share(f"model.layers.{layer}.{name}.weight", dim)
            for layer in range(architecture.layers)
            for stored, (name, dim) in _LAYER.items()
        },
        "norm.weight": share("model.norm.weight", None),
        "output.weight": share(HEAD, 0),
    }
