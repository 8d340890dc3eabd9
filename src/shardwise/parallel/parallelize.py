"""`parallelize`: tensor, expert and data parallelism for a whole model, in that order."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from shardwise.errors import UsageError, did_you_mean
from shardwise.layout import Layout, Mesh, Partial, Placement, Replicate
from shardwise.model.configs import build_model
from shardwise.model.experts import is_experts, width_placements
from shardwise.model.patterns import lookup, matches
from shardwise.model.structure import find_layers, within
from shardwise.model.table import sharding_table
from shardwise.parallel.data_parallel import shard_over_data
from shardwise.parallel.expert_parallel import expert_mesh, shard_experts
from shardwise.parallel.optimizers import watch_optimizers
from shardwise.parallel.tensor_parallel import apply_tensor_parallel
from shardwise.parallel.wrappers import watch_wrappers
from shardwise.tensor.attachment import mesh_of, record_layouts
from shardwise.tensor.comm.groups import current_rank

Table = Mapping[str, Placement | Sequence[Placement]]
_DATA_AXIS = "dp"
_WRAPPED = "base_layer"  # where a PEFT adapter keeps the module that it adapts


def parallelize(
    model: nn.Module,
    mesh: Mesh,
    *,
    table: Table | None = None,
    ep: int = 1,
    etp: int | None = None,
    sequence_parallel: bool = False,
    strict: bool = False,
) -> nn.Module:
    """Shards `model` over `mesh` in place, and returns it. Every rank starts from equal weights.

    Ranks along the axis `dp` take different batches, and their gradients are averaged. Ranks along
    any other axis take the same batch and split the weights, as completion from a transformers
    model's own plan says, or as `table` does. That maps parameter names or patterns to placements;
    the rest is replicated. `ep` splits the experts over all the ranks, and `etp` each one's width.
    """
    if mesh_of(model) is not None:
        raise UsageError("This model is already parallel. Call parallelize once, on a whole model.")
    if "pp" in mesh.names and mesh.degree("pp") > 1:
        raise UsageError(
            f"parallelize does not cut pipeline stages, but got {mesh}. Pass it each stage with "
            "that stage's own mesh, or use `shardwise train --pp`."
        )
    find: Any
    if table is None:
        table = {} if mesh.size == mesh.degree(_DATA_AXIS) else _own_table(model, mesh)
        names, find = _without_adapters(model), dict.get
    else:
        _check_patterns(table, model)
        find = lookup
        names = {name: name for name, _ in model.named_parameters(remove_duplicate=False)}
    placements = {
        name: _per_model_axis(name, entry, mesh)
        for name, known_as in names.items()
        if (entry := find(table, known_as)) is not None
    }
    experts = _experts(model, placements) if len(_model_axes(mesh)) < 2 else []
    for name, degree in (("ep", ep), ("etp", 1 if etp is None else etp)):
        if isinstance(degree, bool) or not isinstance(degree, int) or degree < 1:
            raise UsageError(f"{name}={degree!r} must be a whole number, at least 1.")
        if degree > 1 and not experts:
            raise UsageError(
                f"{name}={degree} splits modules of transformers' experts registry over a (dp, tp) "
                "mesh, but this model has none, or the table places them. Leave it out."
            )
    placements = {name: its for name, its in placements.items() if not within(name, experts)}
    entries = _sequence_entries(model) if sequence_parallel else []
    originals = set(model.parameters())
    distribute(
        model,
        mesh,
        placements,
        experts=experts,
        ep=ep,
        etp=etp,
        sequence_parallel=entries,
        strict=strict,
    )
    for parameter in originals - set(model.parameters()):
        parameter.__class__ = _Replaced
    watch_optimizers(model)
    watch_wrappers(model, mesh)
    for module in model.modules():
        if mesh.size > 1 and hasattr(module, "save_pretrained"):
            vars(module)["save_pretrained"] = _refuse_to_save_shards
    return model


def distribute(
    model: nn.Module,
    mesh: Mesh,
    placements: Mapping[str, Sequence[Placement]],
    *,
    experts: Sequence[str],
    ep: int,
    etp: int | None,
    sequence_parallel: Sequence[str],
    strict: bool,
    compute_dtype: torch.dtype | None = None,
    average: bool = True,
    fsdp: bool = True,
    layers: Sequence[str] | None = None,
    outside_fsdp: Collection[str] = (),
    replicas: Mesh | None = None,
) -> None:
    """`parallelize` with every choice made. Modules and parameters go by their names.

    `mesh` is one replica's. `replicas` has this rank, and those in its place in the others.
    """
    parameter = next(model.parameters(), torch.empty(0))
    rank = current_rank(mesh, meta=parameter.is_meta)
    data_mesh = _along(mesh, rank, [_DATA_AXIS] if _DATA_AXIS in mesh.names else [], _DATA_AXIS)
    tensor_mesh = _along(mesh, rank, _model_axes(mesh), "tp")
    modules = {path: model.get_submodule(path) for path in experts}
    # The mesh of the experts comes first, so that a refusal leaves the model as it was.
    splits_width = all(map(width_placements, modules.values()))
    expert_ranks = expert_mesh(_data_major(mesh), ep, etp, splits_width=splits_width)

    layouts = {
        name: Layout.replicated(p.shape, tensor_mesh) for name, p in model.named_parameters()
    }
    if tensor_mesh.size > 1:
        layouts |= apply_tensor_parallel(
            model,
            tensor_mesh,
            placements,
            local_modules=list(modules.values()),
            sequence_parallel=sequence_parallel,
            strict=strict,
        )
    for path, module in modules.items():
        own = shard_experts(
            module,
            group=expert_ranks.submesh(rank, "ep", "etp"),
            tensor_mesh=tensor_mesh,
            gradient_scale=1 / data_mesh.size if average else 1.0,
        )
        layouts |= {f"{path}.{name}": layout for name, layout in own.items()}
    record_layouts(model, mesh, layouts)
    if mesh.device not in (None, parameter.device.type) and not parameter.is_meta:
        model.to(mesh.device)
    if not fsdp:
        return
    shard_over_data(
        model,
        data_mesh,
        dict.fromkeys(modules.values(), expert_ranks.submesh(rank, "expert_dp")),
        device_type=mesh.device or ("cpu" if parameter.is_meta else parameter.device.type),
        compute_dtype=compute_dtype,
        average=average,
        offsets=[other - rank for other in replicas.ranks] if replicas else [0],
        layers=None if layers is None else [model.get_submodule(path) for path in layers],
        outside=[p for name, p in model.named_parameters() if name in outside_fsdp],
    )


def _model_axes(mesh: Mesh) -> list[str]:
    return [name for name in mesh.names if name not in (_DATA_AXIS, "pp")]


def _along(mesh: Mesh, rank: int, axes: Sequence[str], otherwise: str) -> Mesh:
    if axes:
        return mesh.submesh(rank, *axes)
    return Mesh(device=mesh.device, ranks=[rank], **{otherwise: 1})


def _data_major(mesh: Mesh) -> Mesh:
    """The mesh as (dp, tp), in whatever order it lists its axes."""
    dp = mesh.degree(_DATA_AXIS)
    axis = mesh.axis(_DATA_AXIS) if dp > 1 else None
    ranks = sorted(mesh.ranks, key=lambda rank: 0 if axis is None else mesh.coordinate(rank)[axis])
    return Mesh(device=mesh.device, ranks=ranks, dp=dp, tp=mesh.size // dp)


def _transformers_model(model: nn.Module) -> tuple[str, Any]:
    """The outermost one, through any wrappers, and the prefix of its names."""
    from transformers import PreTrainedModel

    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            return path and f"{path}.", module
    return "", None


def _own_table(model: nn.Module, mesh: Mesh) -> Table:
    prefix, inner = _transformers_model(model)
    if inner is None:
        raise UsageError(
            f"{type(model).__name__} is no transformers model, so it has no placements of its "
            'own. Pass them, as in table={"up.weight": Shard(0), "down.weight": Shard(1)}.'
        )
    if len(_model_axes(mesh)) > 1:
        raise UsageError(
            f"A model's own placements are for one axis besides dp, but got {mesh}. Use "
            "Mesh(dp=..., tp=...), with ep= as an argument of parallelize, or pass a table."
        )
    # A user's subclass may need other arguments. What it adds is replicated.
    kinds = (
        kind for kind in type(inner).__mro__ if kind.__module__.startswith("transformers.models.")
    )
    kind = next(
        (kind for kind in kinds if not kind.__name__.endswith("PreTrainedModel")), type(inner)
    )
    table = sharding_table(
        build_model(inner.config, kind=kind), mesh.size // mesh.degree(_DATA_AXIS)
    )
    return {prefix + name: placement for name, placement in table.items()}


def _sequence_entries(model: nn.Module) -> list[str]:
    prefix, inner = _transformers_model(model)
    if inner is None:
        raise UsageError("sequence_parallel needs a transformers model. Leave it out.")
    embedding = inner.get_input_embeddings()
    paths = [
        path for path, m in inner.named_modules() if m is embedding and isinstance(m, nn.Embedding)
    ]
    return [prefix + path for path in (*paths, *find_layers(inner))]


def _without_adapters(model: nn.Module) -> dict[str, str]:
    """The model's own parameters, each with its name from before PEFT wrapped its module."""
    wrappers = tuple(f"{path}." for path, each in model.named_modules() if _is_adapter(each))
    return {
        name: name.replace(f".{_WRAPPED}.", ".")
        for name, _ in model.named_parameters(remove_duplicate=False)
        if f".{_WRAPPED}." in name or not name.startswith(wrappers)
    }


def _is_adapter(module: nn.Module) -> bool:
    return _WRAPPED in dict(module.named_children())


def _check_patterns(table: Table, model: nn.Module) -> None:
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for pattern in table:
        if not any(name == pattern or matches(name, pattern) for name in names):
            raise UsageError(
                f"The table's entry {pattern!r} matches no parameter.{did_you_mean(pattern, names)}"
            )


def _per_model_axis(
    name: str, entry: Placement | Sequence[Placement], mesh: Mesh
) -> list[Placement]:
    """An entry may leave out the axis dp, and may then be a bare placement."""
    listed = list(entry) if isinstance(entry, Sequence) else [entry]
    axes = _model_axes(mesh)
    if len(listed) == mesh.ndim > len(axes):
        by_axis = dict(zip(mesh.names, listed, strict=True))
        if by_axis.get(_DATA_AXIS, Replicate()) != Replicate():
            raise UsageError(
                f"{name} is placed as {by_axis[_DATA_AXIS]} on the axis dp, which FSDP2 shards by "
                "itself. Use Replicate() there, or give the axis another name."
            )
        listed = [by_axis[axis] for axis in axes]
    if len(listed) != len(axes) or any(isinstance(placement, Partial) for placement in listed):
        raise UsageError(f"{name} needs a Shard or Replicate for each of {axes}, not {entry!r}.")
    return listed


def _experts(model: nn.Module, placements: Mapping[str, Sequence[Placement]]) -> list[str]:
    """The experts modules that neither the table splits nor an adapter wraps."""
    split = [name for name, listed in placements.items() if set(listed) - {Replicate()}]
    return [
        path
        for path, module in model.named_modules()
        if is_experts(module) and not path.endswith(_WRAPPED)
        if not any(within(name, [path]) for name in split)
    ]


class _Replaced(nn.Parameter):
    """No longer the model's. It gets no gradient, so an optimizer would skip it in silence."""

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise UsageError(
            "parallelize replaced this parameter with a shard, so it no longer trains. "
            "Create the optimizer after parallelize, from model.parameters()."
        )


def _refuse_to_save_shards(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise UsageError(
        "This model holds only this rank's shards, so its own save_pretrained would write a wrong "
        "model. Call shardwise.save_pretrained(model, folder) on every rank."
    )
