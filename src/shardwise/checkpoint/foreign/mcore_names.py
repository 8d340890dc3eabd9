"""The tensors of a Megatron or NeMo model before they are split, and how each one splits."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardwise.checkpoint.architecture import EMBEDDING, HEAD, POSITIONS, Architecture
from shardwise.checkpoint.engine.lazy import LazyTensor, cat
from shardwise.checkpoint.model import Tensors
from shardwise.layout import Segment, Shard

_ROWS, _COLUMNS = Shard(0), Shard(1)


class Unsplit(NamedTuple):
    """`shard` is how the tensor ranks share it. None is a whole copy on each."""

    tensor: LazyTensor
    shard: Shard | None = None


@dataclass(frozen=True)
class Names:
    """A name that `weight` or `bias` completes ends in `.` or `_`. The defaults are mcore's own."""

    embedding: str = "embedding.word_embeddings.weight"
    positions: str = "embedding.position_embeddings.weight"
    layers: str = "decoder.layers."
    final_norm: str = "decoder.final_layernorm."
    head: str = "output_layer.weight"
    tied_head: str = "output_layer.weight"
    # Within a layer.
    attention_norm: str = "input_layernorm."
    qkv: str = "self_attention.linear_qkv."
    out: str = "self_attention.linear_proj."
    dense_norm: str = "pre_mlp_layernorm."
    sparse_norm: str = "pre_mlp_layernorm."
    # Within an MLP.
    fc1: str = "linear_fc1."
    separate_up: str | None = None
    """Where the up projection is, if `fc1` holds only the gate."""
    fc2: str = "linear_fc2."
    grouped_qkv: bool = True
    """Otherwise each rank holds its queries, then its keys, then its values."""


LOCAL = Names()
TE = Names(
    attention_norm="self_attention.linear_qkv.layer_norm_", dense_norm="mlp.linear_fc1.layer_norm_"
)
LOCAL_DISTRIBUTED = replace(TE, sparse_norm=TE.dense_norm)
LEGACY = Names(
    embedding="language_model.embedding.word_embeddings.weight",
    positions="language_model.embedding.position_embeddings.weight",
    layers="language_model.encoder.layers.",
    final_norm="language_model.encoder.final_layernorm.",
    head="language_model.output_layer.weight",
    tied_head="word_embeddings.weight",
    qkv="self_attention.query_key_value.",
    out="self_attention.dense.",
    dense_norm="post_attention_layernorm.",
    fc1="dense_h_to_4h.",
    fc2="dense_4h_to_h.",
)
SPECS = {"local": LOCAL, "te": TE}


def spec_of(keys: Collection[str]) -> str:
    if any(key.startswith("language_model.") for key in keys):
        return "legacy"
    return "te" if any(TE.attention_norm in key for key in keys) else "local"


@dataclass(frozen=True)
class Description:
    architecture: Architecture
    tensors: Tensors
    names: Names

    def first(self) -> dict[str, Unsplit]:
        """What comes before the layers."""
        entries = {self.names.embedding: Unsplit(self.tensors[EMBEDDING], _ROWS)}
        if self.architecture.learned_positions:
            entries[self.names.positions] = Unsplit(self.tensors[POSITIONS])
        return entries

    def last(self, copies_tied_head: bool) -> dict[str, Unsplit]:
        """What comes after the layers."""
        entries = self._whole(self.names.final_norm, "model.norm.")
        if not self.architecture.tied:
            entries[self.names.head] = Unsplit(self.tensors[HEAD], _ROWS)
        elif copies_tied_head:
            entries[self.names.tied_head] = Unsplit(self.tensors[EMBEDDING], _ROWS)
        return entries

    def layer(self, layer: int) -> dict[str, Unsplit]:
        """All of a layer but its routed experts."""
        names, prefix = self.names, f"model.layers.{layer}."
        entries = self._whole(names.attention_norm, f"{prefix}input_layernorm.")
        entries |= self._attention(f"{prefix}self_attn.")
        sparse = f"{prefix}mlp.gate.weight" in self.tensors
        norm = names.sparse_norm if sparse else names.dense_norm
        entries |= self._whole(norm, f"{prefix}post_attention_layernorm.")
        if not sparse:
            return entries | self._mlp("mlp.", f"{prefix}mlp.")
        entries |= self._whole("mlp.router.", f"{prefix}mlp.gate.")
        entries |= self._mlp("mlp.shared_experts.", f"{prefix}mlp.shared_expert.")
        return entries | self._whole("mlp.shared_experts.gate_", f"{prefix}mlp.shared_expert_gate.")

    def expert(self, layer: int, expert: int) -> dict[str, Unsplit]:
        return self._mlp("", f"model.layers.{layer}.mlp.experts.{expert}.")

    def _kinds(self, logical: str) -> Iterator[tuple[str, LazyTensor]]:
        for kind in ("weight", "bias", "expert_bias"):
            if logical + kind in self.tensors:
                yield kind, self.tensors[logical + kind]

    def _whole(self, stored: str, logical: str) -> dict[str, Unsplit]:
        return {stored + kind: Unsplit(tensor) for kind, tensor in self._kinds(logical)}

    def _by_rows(self, stored: str, logical: str) -> dict[str, Unsplit]:
        return {stored + kind: Unsplit(tensor, _ROWS) for kind, tensor in self._kinds(logical)}

    def _by_columns(self, stored: str, logical: str) -> dict[str, Unsplit]:
        """The bias is added after the ranks' results are summed, so each has all of it."""
        return {
            stored + kind: Unsplit(tensor, _COLUMNS if kind == "weight" else None)
            for kind, tensor in self._kinds(logical)
        }

    def _attention(self, prefix: str) -> dict[str, Unsplit]:
        entries = {}
        for kind, _ in self._kinds(f"{prefix}q_proj."):
            parts = [self.tensors[f"{prefix}{name}_proj.{kind}"] for name in "qkv"]
            grouped = (
                _grouped(parts, self.architecture.kv_heads) if self.names.grouped_qkv else None
            )
            entries[self.names.qkv + kind] = grouped or _fused(parts)
        for name in "qk":
            entries |= self._whole(f"self_attention.{name}_layernorm.", f"{prefix}{name}_norm.")
        if self.architecture.head_scale:
            scale = self.tensors[f"{prefix}head_scale"]
            entries["self_attention.head_scale_tensor"] = Unsplit(scale, _COLUMNS)
        return entries | self._by_columns(self.names.out, f"{prefix}o_proj.")

    def _mlp(self, stored: str, logical: str) -> dict[str, Unsplit]:
        names, gate, up = self.names, f"{logical}gate_proj.", f"{logical}up_proj."
        if not self.architecture.gated:
            entries = self._by_rows(stored + names.fc1, up)
        elif names.separate_up:
            entries = self._by_rows(stored + names.fc1, gate)
            entries |= self._by_rows(stored + names.separate_up, up)
        else:
            entries = {
                stored + names.fc1 + kind: _fused([tensor, self.tensors[up + kind]])
                for kind, tensor in self._kinds(gate)
            }
        return entries | self._by_columns(stored + names.fc2, f"{logical}down_proj.")


def _fused(parts: list[LazyTensor]) -> Unsplit:
    """Each rank holds its share of every part: [a1, b1] and [a2, b2] of [a1, a2, b1, b2]."""
    return Unsplit(cat(parts), Shard(0, segments=[Segment(part.shape[0]) for part in parts]))


def _grouped(parts: list[LazyTensor], groups: int) -> Unsplit:
    """Group by group: its query heads, its key head, its value head. Ranks cut that evenly."""
    sized = [(part, part.shape[0] // groups) for part in parts]
    rows = (part.narrow(0, group * size, size) for group in range(groups) for part, size in sized)
    return Unsplit(cat(rows), _ROWS)
