"""What a model computes, in no format's words, and the logical tensors that follow from that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from shardwise.checkpoint.settings import Settings
from shardwise.errors import UsageError

MAX_LAYERS = 10_000
MAX_LAYER_PARTS = 200_000
"""The limit on layers times experts, and on layers times key/value heads."""

EMBEDDING = "model.embed_tokens.weight"
POSITIONS = "model.embed_positions.weight"
HEAD = "lm_head.weight"
Shapes = dict[str, tuple[int, ...]]


def _about(description: str, default: Any) -> Any:
    return field(default=default, metadata={"about": description})


@dataclass(frozen=True)
class Architecture:
    """A decoder-only transformer. The defaults are Llama's."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int = _about("the number of key/value heads", 0)
    head_size: int = _about("the head size", 0)
    mlp_width: int = 0
    positions: int = 0
    activation: str = _about("the activation", "silu")
    gated: bool = _about("whether the MLP is gated", True)
    norm: str = _about("the kind of norm", "rms")  # Or "layer", which has a bias.
    norm_epsilon: float = 1e-5
    norm_offset: bool = _about("whether norm weights are stored less 1", False)
    final_norm: bool = _about("whether there is a final norm", True)
    qkv_bias: bool = _about("the biases of the queries, keys and values", False)
    out_bias: bool = _about("the bias of the attention's output", False)
    mlp_bias: bool = _about("the biases of the MLP", False)
    qk_norm: str | None = _about("the q/k norm", None)  # Over "each head" or "all heads".
    head_scale: bool = _about("a learned scale for each head", False)
    learned_positions: bool = _about("whether positions are learned", False)
    rope_fraction: float = _about("the rotary share of each head", 1.0)  # 0 without RoPE.
    rope_theta: float = _about("the rotary base", 10000.0)
    rope_interleaved: bool = _about("interleaved rotary pairs", False)
    rope_scaling: Mapping[str, Any] | None = _about("the rotary scaling", None)
    window: int = _about("the sliding window", 0)
    tied: bool = _about("whether the embeddings are tied", False)
    experts: int = _about("the number of experts", 0)
    expert_width: int = 0
    top_k: int = 0
    renormalize: bool = _about("whether the top-k routing weights are renormalized", True)
    sparse_layers: tuple[int, ...] = _about("which layers have experts", ())
    shared_width: int = _about("the shared expert", 0)
    shared_gate: bool = _about("the shared expert's gate", False)
    expert_bias: bool = _about("the router's expert bias", False)
    peculiar: tuple[str, ...] = ()
    """Settings that change what the model computes and that only its own format can state."""
    spelled: Mapping[str, str] = field(default_factory=dict, compare=False)
    """For messages: how the source's settings put each field."""

    def check(self, label: str) -> "Architecture":
        if self.heads % self.kv_heads:
            raise UsageError(
                f"{label} gives {self.heads} attention heads, which must be a multiple of its "
                f"{self.kv_heads} key/value heads. Correct it there."
            )
        if self.layers * max(self.experts, self.kv_heads) > MAX_LAYER_PARTS:
            raise UsageError(
                f"{label} gives {self.layers:,} layers of {self.experts:,} experts and "
                f"{self.kv_heads:,} key/value heads. The limit on layers times either is "
                f"{MAX_LAYER_PARTS:,}."
            )
        return self

    def lost_in(self, other: "Architecture") -> list[str]:
        """In words, what would change if this model were run as `other`."""
        idle = {"spelled", "peculiar"}
        if len(self.sparse_layers) == self.layers:
            idle.add("mlp_width")
        if not (self.rope_fraction and other.rope_fraction):
            idle |= {"rope_theta", "rope_interleaved", "rope_scaling"}
        if not (self.experts and other.experts):
            idle |= {"expert_width", "top_k", "renormalize", "sparse_layers"}
        lost = [
            f"{entry.metadata.get('about', entry.name)} "
            f"({self.spelled.get(entry.name) or getattr(self, entry.name)})"
            for entry in fields(self)
            if entry.name not in idle and getattr(self, entry.name) != getattr(other, entry.name)
        ]
        return lost + sorted(set(self.peculiar) ^ set(other.peculiar))

    def shapes(self, rows: int) -> Shapes:
        """The logical tensors, for a vocabulary of `rows`. The names are Qwen-MoE's on disk."""
        shapes: Shapes = {EMBEDDING: (rows, self.hidden)}
        if self.learned_positions:
            shapes[POSITIONS] = (self.positions, self.hidden)
        for layer in range(self.layers):
            inner = {**self._attention(), **self._feed_forward(layer in self.sparse_layers)}
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in inner.items()}
        if self.final_norm:
            shapes |= self._norm("model.norm", self.hidden)
        return shapes if self.tied else {**shapes, HEAD: (rows, self.hidden)}

    def _norm(self, name: str, size: int) -> Shapes:
        kinds = ("weight", "bias") if self.norm == "layer" else ("weight",)
        return {f"{name}.{kind}": (size,) for kind in kinds}

    def _attention(self) -> Shapes:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        shapes = self._norm("input_layernorm", self.hidden)
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            shapes |= _linear(f"self_attn.{name}_proj", rows, self.hidden, self.qkv_bias)
            if self.qk_norm and name != "v":
                size = self.head_size if self.qk_norm == "each head" else rows
                shapes |= self._norm(f"self_attn.{name}_norm", size)
        if self.head_scale:
            shapes["self_attn.head_scale"] = (1, self.heads, 1, 1)
        return shapes | _linear("self_attn.o_proj", self.hidden, queries, self.out_bias)

    def _feed_forward(self, sparse: bool) -> Shapes:
        shapes = self._norm("post_attention_layernorm", self.hidden)
        if not sparse:
            return shapes | self._mlp("mlp", self.mlp_width)
        shapes |= _linear("mlp.gate", self.experts, self.hidden, self.mlp_bias)
        if self.expert_bias:
            shapes["mlp.gate.expert_bias"] = (self.experts,)
        for expert in range(self.experts):
            shapes |= self._mlp(f"mlp.experts.{expert}", self.expert_width)
        if self.shared_width:
            shapes |= self._mlp("mlp.shared_expert", self.shared_width)
        if self.shared_gate:
            shapes["mlp.shared_expert_gate.weight"] = (1, self.hidden)
        return shapes

    def _mlp(self, name: str, width: int) -> Shapes:
        shapes: Shapes = {}
        for part in ("gate", "up") if self.gated else ("up",):
            shapes |= _linear(f"{name}.{part}_proj", width, self.hidden, self.mlp_bias)
        return shapes | _linear(f"{name}.down_proj", self.hidden, width, self.mlp_bias)


def _linear(name: str, rows: int, columns: int, bias: bool) -> Shapes:
    return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if bias else {})


def llama3_scaling(factor: float) -> dict[str, Any]:
    """The one form of Llama 3.1's scaling that Meta's code, Megatron and NeMo compute."""
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


def halves_from_pairs(rotary: int, head_size: int) -> list[int]:
    """The order of a head's rows that turns adjacent rotary pairs into pairs half a span apart."""
    return [*range(0, rotary, 2), *range(1, rotary, 2), *range(rotary, head_size)]


def translate(
    architecture: Architecture,
    kept: Mapping[str, Any] | None,
    fresh: Mapping[str, Any],
    read: Callable[[Settings], Architecture],
) -> tuple[dict[str, Any], list[str]]:
    """A format's settings for a model, and what they lose. Nothing is lost if that is empty.

    `kept` are settings that the model had in that format before, and `fresh` the format's best
    attempt. Each candidate is read back, so a setting that the format would ignore cannot pass.
    """
    for candidate in (kept, {**kept, **fresh}) if kept else ():
        try:
            if not architecture.lost_in(read(Settings(candidate, "The kept settings"))):
                return dict(candidate), []
        except UsageError:
            continue
    return dict(fresh), architecture.lost_in(read(Settings(fresh, "The translated settings")))
