"""Muon: momentum, orthogonalised one logical matrix at a time, wherever its parts lie.

A logical matrix is one expert's, and one segment of a fused weight.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.layout import Mesh, Part, Shard
from shardwise.model.experts import factor_names, is_experts
from shardwise.parallel.state import LocalShard, clip_gradients
from shardwise.tensor.comm.together import together
from shardwise.tensor.comm.transport import Communicator
from shardwise.train.lora import projections
from shardwise.train.optimizers.owners import Piece, Unit, assign_units, in_rounds
from shardwise.train.spec import TrainSpec

# Those of torch.optim.Muon.
_COEFFICIENTS, _ITERATIONS, _EPS = (3.4445, -4.7750, 2.0315), 5, 1e-7


@dataclass(frozen=True)
class Segments:
    """The logical matrices in a weight's last two dimensions."""

    dim: int = -2
    slices: tuple[slice, ...] = (slice(None),)


def muon_weights(spec: TrainSpec) -> dict[str, Segments]:
    """The matrices in the layers that train, and LoRA's factors. No layout has a say in them."""
    if spec.options.optimizer != "muon":
        return {}
    model, table, weights = spec.meta_model(), spec.table_at(2), {}
    for name, projection in projections(model, spec.structure, spec.survey).items():
        module, shape = model.get_submodule(name.rpartition(".")[0]), spec.shapes[name]
        outputs, split, segments = (
            -1 if projection.is_transposed else -2,
            table.get(name),
            Segments(),
        )
        if is_experts(module) and projection.name == "gate_up_proj":
            half = shape[outputs] // 2
            halves, in_turn = (
                (slice(half), slice(half, None)),
                (slice(0, None, 2), slice(1, None, 2)),
            )
            segments = Segments(outputs, halves if module.is_concatenated else in_turn)
        elif isinstance(split, Shard) and split.segments and split.dim >= len(shape) - 2:
            edges = itertools.accumulate((each.size for each in split.segments), initial=0)
            slices = itertools.starmap(slice, itertools.pairwise(edges))
            segments = Segments(split.dim - len(shape), tuple(slices))
        if name not in spec.frozen:
            weights[name] = segments
        elif spec.lora and name in spec.lora.targets:
            (a, b), of_outputs = factor_names(name), segments.dim == outputs
            weights[a] = Segments() if of_outputs else Segments(-1, segments.slices)
            weights[b] = Segments(-2, segments.slices) if of_outputs else Segments()
    return weights


def orthogonalized(matrices: Tensor) -> Tensor:
    """Newton-Schulz on [experts, rows, columns], scaled so that AdamW's learning rates fit."""
    (a, b, c), is_tall = _COEFFICIENTS, matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    # Row by row: one fp32 sum over a large matrix is inexact.
    norms = torch.linalg.vector_norm(x, dim=2, dtype=torch.float32).norm(dim=1).clamp(min=_EPS)
    x = (x / norms[:, None, None]).to(x.dtype)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x) * (0.2 * math.sqrt(x.shape[2]))


class Muon:
    """torch's, with Nesterov momentum and `match_rms_adamw`, but in the run's compute dtype.

    All ranks make it together. Those of `mesh` hold the same layers, and count within it.
    """

    def __init__(
        self,
        local_shards: Sequence[LocalShard],
        segments: Mapping[str, Segments],
        spec: TrainSpec,
        mesh: Mesh,
        rank: int,
        device: torch.device,
    ) -> None:
        self._options, self._segments, self._rank = spec.options, segments, mesh.ranks.index(rank)
        self._nothing = torch.empty(0, dtype=spec.compute_dtype, device=device)
        self._comm = Communicator.along(mesh, mesh.names, "muon")
        self._shards = {held.name: held for held in local_shards if held.local.numel()}
        self.moments = {"momentum": {n: torch.zeros_like(h.local) for n, h in self._shards.items()}}
        mine = {name: (held.part, held.is_first_copy) for name, held in self._shards.items()}
        everyones = together(spec.dims.mesh, lambda: mine)  # A stage has no group for objects.
        units = list(assign_units([everyones[each] for each in mesh.ranks]))
        own = [unit for unit in units if unit.owner == self._rank]
        self._unshared = [unit for unit in own if len(unit.pieces) == 1]
        self._rounds = [
            [unit for unit in each if any(piece.rank == self._rank for piece in unit.pieces)]
            for each in in_rounds([unit for unit in units if len(unit.pieces) > 1])
        ]

    @torch.no_grad()
    def update(self, step: int, lr: float, norm: Tensor | None = None) -> None:
        """Given the gradient's `norm`, it clips the gradient first."""
        if norm is not None:
            clip_gradients(self._shards.values(), norm, self._options.clip)
        for unit in self._unshared:
            (piece,) = unit.pieces
            self._apply(unit, piece, self._orthogonalize(unit, self._direction(unit, piece)), lr)
        for units in self._rounds:
            self._update_shared(units, lr)

    def _update_shared(self, units: list[Unit], lr: float) -> None:
        # Both lists are in the order of their peers, and within a peer in that of the units.
        held = [(u, p) for u in units for p in u.pieces if p.rank == self._rank]
        held.sort(key=lambda each: each[0].owner)
        owned = [(u, p) for u in units if u.owner == self._rank for p in u.pieces]
        owned.sort(key=lambda each: each[1].rank)

        directions = [(u, p, self._direction(u, p)) for u, p in held]
        sources = [(u, p) for u, p in owned if p.is_first_copy]
        sent = [(u.owner, x) for u, p, x in directions if p.is_first_copy]
        received = self._exchange(sent, [(p.rank, p) for _, p in sources])
        wholes = {id(u): self._nothing.new_empty(u.shape) for u, _ in owned}
        for (unit, piece), local in zip(sources, received, strict=True):
            for box, here in piece.part.boxes():
                wholes[id(unit)][box.slices] = local[here.slices]

        updates = {id(u): self._orthogonalize(u, wholes[id(u)]) for u in units if id(u) in wholes}
        sent = [(p.rank, _local(updates[id(u)], p.part)) for u, p in owned]
        received = self._exchange(sent, [(u.owner, p) for u, p in held])
        for (unit, piece), update in zip(held, received, strict=True):
            self._apply(unit, piece, update, lr)

    def _exchange(
        self, sent: list[tuple[int, Tensor]], expected: list[tuple[int, Piece]]
    ) -> list[Tensor]:
        send, receive = [0] * self._comm.size, [0] * self._comm.size
        for peer, tensor in sent:
            send[peer] += tensor.numel()
        for peer, piece in expected:
            receive[peer] += piece.size
        flat = torch.cat([self._nothing, *(tensor.flatten() for _, tensor in sent)])
        flat = self._comm.all_to_all(flat, send, receive)
        pieces = [piece for _, piece in expected]
        locals_ = flat.split([piece.size for piece in pieces]) if pieces else ()
        return [x.view(piece.part.local_shape) for x, piece in zip(locals_, pieces, strict=True)]

    def _direction(self, unit: Unit, piece: Piece) -> Tensor:
        """Advances the momentum too. A missing gradient counts as zero."""
        momentum, beta = (
            self.moments["momentum"][unit.name][piece.rows],
            self._options.muon_momentum,
        )
        grad = self._shards[unit.name].local_grad
        grad = torch.zeros_like(momentum) if grad is None else grad[piece.rows]
        return grad.lerp(momentum.lerp_(grad, 1 - beta), beta).to(self._nothing.dtype)

    def _orthogonalize(self, unit: Unit, whole: Tensor) -> Tensor:
        segments, batch = self._segments[unit.name], whole if whole.ndim == 3 else whole[None]
        for each in segments.slices:
            matrices = batch[:, each] if segments.dim == -2 else batch[:, :, each]
            matrices.copy_(orthogonalized(matrices))
        return whole

    def _apply(self, unit: Unit, piece: Piece, update: Tensor, lr: float) -> None:
        weight = self._shards[unit.name].local[piece.rows]
        weight.mul_(1 - lr * self._options.weight_decay).add_(update, alpha=-lr)


def _local(whole: Tensor, part: Part) -> Tensor:
    local = whole.new_empty(part.local_shape)
    for box, here in part.boxes():
        local[here.slices] = whole[box.slices]
    return local
