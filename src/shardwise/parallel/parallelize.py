"""`parallelize`: tensor, expert and data parallelism for a whole model, in that order."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardwise.errors import UsageError, did_you_mean
from shardwise.families import FAMILIES, Family, family_of, lookup, matches
from shardwise.layout import Layout, Mesh, Partial, Placement, Replicate
from shardwise.parallel.data_parallel import shard_over_data
from shardwise.parallel.expert_parallel import expert_mesh, shard_experts
from shardwise.parallel.optimizers import watch_optimizers
from shardwise.parallel.state import mesh_of, record_layouts
from shardwise.parallel.tensor_parallel import apply_tensor_parallel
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
    any other axis take the same batch and split the weights, as the model's family says or as
    `table` does. That maps parameter names or patterns to placements; the rest is replicated.
    `ep` splits the experts over all the ranks, and `etp` each expert's width.
    """
    if mesh_of(model) is not None:
        raise UsageError("This model is already parallel. Call parallelize once, on a whole model.")
    if "pp" in mesh.names and mesh.degree("pp") > 1:
        raise UsageError(
            f"parallelize does not cut pipeline stages, but got {mesh}. Pass it each stage with "
            "that stage's own mesh, or use `shardwise train --pp`."
        )
    config = _config_of(model)
    family = FAMILIES.get(config.get("model_type", ""))
    if table is None:
        table = {} if mesh.size == mesh.degree(_DATA_AXIS) else _family_table(model, mesh)
        names = _without_adapters(model)
    else:
        _check_patterns(table, model)
        names = {name: name for name, _ in model.named_parameters(remove_duplicate=False)}
    placements = {
        name: _per_model_axis(name, entry, mesh)
        for name, known_as in names.items()
        if (entry := lookup(table, known_as)) is not None
    }
    experts = _family_experts(model, family, placements) if len(_model_axes(mesh)) < 2 else {}
    for name, degree in (("ep", ep), ("etp", 1 if etp is None else etp)):
        if isinstance(degree, bool) or not isinstance(degree, int) or degree < 1:
            raise UsageError(f"{name}={degree!r} must be a whole number, at least 1.")
        if degree > 1 and not experts:
            raise UsageError(
                f"{name}={degree} splits the experts of a supported family over a (dp, tp) mesh, "
                "but this model has none, or the table places them. Leave it out."
            )
    if sequence_parallel and family is None:
        raise UsageError("sequence_parallel needs a model of a supported family. Leave it out.")
    widths = family.experts.width_table(family.sizes(config)) if family and family.experts else {}
    originals = set(model.parameters())
    distribute(
        model,
        mesh,
        placements,
        experts=experts,
        widths=widths,
        ep=ep,
        etp=etp,
        sequence_parallel=family if sequence_parallel else None,
        strict=strict,
    )
    for parameter in originals - set(model.parameters()):
        parameter.__class__ = _Replaced
    watch_optimizers(model)
    for module in model.modules():
        if mesh.size > 1 and hasattr(module, "save_pretrained"):
            vars(module)["save_pretrained"] = _refuse_to_save_shards
    return model


def distribute(
    model: nn.Module,
    mesh: Mesh,
    placements: Mapping[str, Sequence[Placement]],
    *,
    experts: Mapping[str, Callable[..., Tensor]],
    widths: Mapping[str, Placement],
    ep: int,
    etp: int | None,
    sequence_parallel: Family | None,
    strict: bool,
    compute_dtype: torch.dtype | None = None,
    average: bool = True,
    fsdp: bool = True,
) -> None:
    """`parallelize` with every choice made. `experts` has each experts module's local forward."""
    parameter = next(model.parameters(), torch.empty(0))
    rank = current_rank(mesh, meta=parameter.is_meta)
    replicas = _along(mesh, rank, [_DATA_AXIS] if _DATA_AXIS in mesh.names else [], _DATA_AXIS)
    tensor_mesh = _along(mesh, rank, _model_axes(mesh), "tp")
    modules = {path: model.get_submodule(path) for path in experts}
    # The mesh of the experts comes first, so that a refusal leaves the model as it was.
    expert_ranks = expert_mesh(_data_major(mesh), ep, etp)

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
            experts[path],
            widths,
            group=expert_ranks.submesh(rank, "ep", "etp"),
            tensor_mesh=tensor_mesh,
            gradient_scale=1 / replicas.size if average else 1.0,
        )
        layouts |= {f"{path}.{name}": layout for name, layout in own.items()}
    record_layouts(model, mesh, layouts)
    if mesh.device not in (None, parameter.device.type) and not parameter.is_meta:
        model.to(mesh.device)
    if not fsdp:
        return
    shard_over_data(
        model,
        replicas,
        dict.fromkeys(modules.values(), expert_ranks.submesh(rank, "expert_dp")),
        device_type=mesh.device or ("cpu" if parameter.is_meta else parameter.device.type),
        compute_dtype=compute_dtype,
        average=average,
    )


def _config_of(model: nn.Module) -> dict[str, Any]:
    config: Any = getattr(model, "config", None)
    return config.to_dict() if hasattr(config, "to_dict") else {}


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


def _family_table(model: nn.Module, mesh: Mesh) -> Table:
    config = _config_of(model)
    try:
        family = family_of(config)
    except UsageError as error:
        raise UsageError(
            f"{type(model).__name__} has no built-in placements. {error} For any other model, "
            'pass them, as in table={"up.weight": Shard(0), "down.weight": Shard(1)}.'
        ) from None
    if len(_model_axes(mesh)) > 1:
        raise UsageError(
            f"A family's placements are for one axis besides dp, but got {mesh}. Use "
            "Mesh(dp=..., tp=...), with ep= as an argument of parallelize, or pass a table."
        )
    return family.table(config)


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


def _family_experts(
    model: nn.Module, family: Family | None, placements: Mapping[str, Sequence[Placement]]
) -> dict[str, Callable[..., Tensor]]:
    """The experts modules that the table leaves to us, each with our kernel as its forward."""
    if family is None or family.experts is None:
        return {}
    from shardwise.integrations.experts import experts_forward

    split = {
        name.rpartition(".")[0]
        for name, listed in placements.items()
        if any(placement != Replicate() for placement in listed)
    }
    return {
        path: functools.partial(experts_forward, module)
        for path, module in model.named_modules()
        if matches(path, family.experts.module) and path not in split and not _is_adapter(module)
    }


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
