"""What each rank of a Megatron or NeMo model holds."""

import functools
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardwise.checkpoint.architecture import Architecture
from shardwise.checkpoint.containers.torch_save import Saved
from shardwise.checkpoint.engine.assemble import Search
from shardwise.checkpoint.engine.lazy import LazyTensor, stack
from shardwise.checkpoint.errors import DamagedCheckpoint
from shardwise.checkpoint.foreign.mcore_names import Description, Names, Unsplit
from shardwise.checkpoint.model import Degrees, Style, Tensors
from shardwise.errors import UsageError
from shardwise.layout import Layout, Mesh, Shard

EXPERT_LAYOUTS = ("sequential", "te-grouped", "grouped")
EXTRA_STATE = "_extra_state"
_LINEAR_MODULES = {"linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"}


class Rank(NamedTuple):
    """A rank's index for each of Degrees."""

    tp: int
    pp: int
    ep: int
    etp: int


def ranks(degrees: Degrees) -> Iterator[Rank]:
    """Attention and experts count a stage's ranks each in their own way, so this is no grid."""
    for stage in range(degrees.pp):
        for rank in range(math.lcm(degrees.tp, degrees.ep * degrees.etp)):
            expert, share = divmod(rank, degrees.etp)
            yield Rank(rank % degrees.tp, stage, expert % degrees.ep, share)


def check_degrees(architecture: Architecture, degrees: Degrees) -> None:
    """The sizes that Megatron cuts must divide. The layers are left to `even_stages`."""
    model, tp = architecture, degrees.tp
    if not model.experts and (degrees.ep > 1 or degrees.etp not in (1, tp)):
        raise UsageError(
            f"ep={degrees.ep} and etp={degrees.etp} split experts, but the model has none. "
            "Leave both out."
        )
    if degrees.vp > 1 and degrees.pp == 1:
        raise UsageError(f"vp={degrees.vp} interleaves pipeline stages, so it needs pp above 1.")
    dense = len(model.sparse_layers) < model.layers
    sizes = [
        ("tp", "the number of attention heads", model.heads),
        ("tp", "the rows of the fused QKV", (model.heads + 2 * model.kv_heads) * model.head_size),
        ("tp", "the MLP's width", model.mlp_width * dense),
        ("tp", "the shared expert's width", model.shared_width),
        ("ep", "the number of experts", model.experts),
        ("etp", "the experts' width", model.expert_width),
    ]
    for name, what, size in sizes:
        _require_divisor(name, getattr(degrees, name), what, size)
    if model.kv_heads % tp and tp % model.kv_heads:
        raise UsageError(
            f"tp={tp} must divide the number of key/value heads, {model.kv_heads}, or be a "
            "multiple of it."
        )


def _require_divisor(name: str, degree: int, what: str, size: int) -> None:
    if size % degree:
        divisors = ", ".join(str(n) for n in range(1, min(size, 128) + 1) if size % n == 0)
        raise UsageError(f"{name}={degree} must divide {what}, {size}. These do: {divisors}.")


def even_stages(layers: int, degrees: Degrees) -> tuple[int, ...]:
    chunks = degrees.pp * degrees.vp
    _require_divisor("pp*vp" if degrees.vp > 1 else "pp", chunks, "the number of layers", layers)
    return (layers // chunks,) * chunks


@functools.lru_cache(maxsize=256)
def _layout(shape: tuple[int, ...], shard: Shard, degree: int) -> Layout:
    return Layout(shape, Mesh(tp=degree), [shard])


def _shares(entries: Mapping[str, Unsplit], index: int, degree: int) -> dict[str, LazyTensor]:
    return {
        name: tensor.take(_layout(tensor.shape, shard, degree).part(index))
        if shard and degree > 1
        else tensor
        for name, (tensor, shard) in entries.items()
    }


class Partition:
    def __init__(self, description: Description, degrees: Degrees, style: Style) -> None:
        self.description, self.degrees, self.style = description, degrees, style
        self._edges = list(itertools.accumulate(style.stage_layers, initial=0))
        self._layer = functools.cache(description.layer)
        if style.experts == "grouped" and description.architecture.mlp_bias:
            raise UsageError("--experts grouped has no place for biases. Choose another layout.")

    def is_last(self, rank: Rank, chunk: int) -> bool:
        return (rank.pp, chunk) == (self.degrees.pp - 1, self.degrees.vp - 1)

    def state(self, rank: Rank, chunk: int = 0) -> dict[str, LazyTensor]:
        """The tensors of one of a rank's virtual pipeline chunks."""
        description, share = self.description, (rank.tp, self.degrees.tp)
        position = chunk * self.degrees.pp + rank.pp
        state = _shares(description.first(), *share) if position == 0 else {}
        for number, layer in enumerate(range(self._edges[position], self._edges[position + 1])):
            inner = _shares(self._layer(layer), *share)
            if "mlp.router.weight" in inner:
                inner |= {f"mlp.experts.{k}": v for k, v in self._experts(layer, rank).items()}
            state |= {f"{description.names.layers}{number}.{k}": v for k, v in inner.items()}
        if self.is_last(rank, chunk):
            state |= _shares(description.last(self.style.stores_tied_head), *share)
        return state

    def _experts(self, layer: int, rank: Rank) -> dict[str, LazyTensor]:
        architecture = self.description.architecture
        count = architecture.experts // self.degrees.ep
        experts = [
            _shares(self.description.expert(layer, rank.ep * count + n), rank.etp, self.degrees.etp)
            for n in range(count)
        ]
        if self.style.experts == "grouped":
            # The declared shapes are two-dimensional, but the bytes are each expert's transpose.
            fc1, fc2 = (stack(e[f"linear_fc{n}.weight"].mT for e in experts) for n in (1, 2))
            return {
                "weight1": fc1.reshape((architecture.hidden, count * fc1.shape[2])),
                "weight2": fc2.reshape((count * fc2.shape[1], architecture.hidden)),
            }
        pattern = "{1}{0}" if self.style.experts == "te-grouped" else "local_experts.{0}.{1}"
        return {
            pattern.format(number, name): tensor
            for number, expert in enumerate(experts)
            for name, tensor in expert.items()
        }


def extra_states(keys: Iterable[str], stateful: Collection[str]) -> list[str]:
    """The keys that a strict load expects beside the weights: linear layers', and `stateful`'s."""
    modules = dict.fromkeys(k.rpartition(".")[0] for k in keys if ".layer_norm_" not in k)
    attention = [module for module in modules if module.endswith(".linear_proj")]
    modules |= dict.fromkeys(
        module.replace("linear_proj", "core_attention") for module in attention
    )
    wanted = {*_LINEAR_MODULES, *stateful}
    return [f"{module}.{EXTRA_STATE}" for module in modules if module.rpartition(".")[2] in wanted]


def stateful_modules(keys: Iterable[str]) -> frozenset[str]:
    """Transformer Engine's versions differ in which other modules have extra state."""
    modules = frozenset(key.split(".")[-2] for key in keys if key.endswith(f".{EXTRA_STATE}"))
    return modules - {"output_layer"}


def with_extra_states(
    partition: Partition, rank: Rank, chunk: int, stateful: Collection[str]
) -> dict[str, LazyTensor | None]:
    state = partition.state(rank, chunk)
    head = [f"output_layer.{EXTRA_STATE}"] if partition.is_last(rank, chunk) else []
    return {**state, **dict.fromkeys([*extra_states(state, stateful), *head])}


def take_buffers(tensors: dict[str, LazyTensor]) -> Tensors:
    return {
        key: tensors.pop(key) for key in list(tensors) if key.endswith("rotary_pos_emb.inv_freq")
    }


class Held(NamedTuple):
    """One chunk of one rank, as stored."""

    rank: Rank
    chunk: int
    tensors: Tensors
    where: str


class RankReader:
    """Collects the ranks' state dictionaries, and finds the logical tensors in them."""

    def __init__(self) -> None:
        self.held: list[Held] = []
        self.keys: set[str] = set()
        self.buffers: dict[str, LazyTensor] = {}
        self.has_extra_state = False

    def weights(self, saved: Saved, state: Mapping[str, Any]) -> dict[str, LazyTensor]:
        self.keys.update(state)
        extra = {key for key in state if EXTRA_STATE in key.rpartition(".")[2]}
        self.has_extra_state |= any(state[key] is not None for key in extra)
        tensors = {
            key: saved.tensor(key, value) for key, value in state.items() if key not in extra
        }
        self.buffers |= take_buffers(tensors)
        return tensors

    @property
    def left_behind(self) -> tuple[str, ...]:
        return ("Transformer Engine's _extra_state (FP8 scales)",) if self.has_extra_state else ()

    def find(
        self, architecture: Architecture, degrees: Degrees, names: Names
    ) -> tuple[Tensors, Style]:
        check_degrees(architecture, degrees)
        first = self.held[0]
        if not (embedding := first.tensors.get(names.embedding)) or not embedding.box.numel > 1:
            raise DamagedCheckpoint.because(f"{first.where} lacks the tensor {names.embedding}")
        style = Style(
            experts=self._expert_layout() if architecture.experts else None,
            stores_tied_head=names.tied_head in self.keys,
            stage_layers=self._stage_layers(architecture.layers, degrees, names),
        )
        search = Search(architecture.shapes(embedding.shape[0] * degrees.tp))
        partition = Partition(Description(architecture, search.sought, names), degrees, style)
        for rank, chunk, tensors, where in self.held:
            search.match(partition.state(rank, chunk), tensors, where)
        return search.found(), style

    def _expert_layout(self) -> str:
        if any(key.endswith(".experts.weight1") for key in self.keys):
            return "grouped"
        grouped = any(key.endswith(".experts.linear_fc1.weight0") for key in self.keys)
        return "te-grouped" if grouped else "sequential"

    def _stage_layers(self, layers: int, degrees: Degrees, names: Names) -> tuple[int, ...]:
        """Counted, since stages may be uneven."""
        if degrees.pp * degrees.vp == 1:
            return (layers,)
        number = re.compile(re.escape(names.layers) + r"(\d+)\.")
        counts: Sequence[int] = [
            len({match[1] for key in held.tensors if (match := number.match(key))})
            for held in sorted(self.held, key=lambda held: (held.chunk, held.rank.pp))
            if held.rank == Rank(0, held.rank.pp, 0, 0)
        ]
        if sum(counts) != layers:
            raise DamagedCheckpoint.because(
                f"The pipeline stages of {self.held[0].where} and its peers hold {list(counts)} "
                f"layers, but the configuration has {layers} in all"
            )
        return tuple(counts)
