"""Tensor parallelism for an unmodified model: cut its parameters, and let the rules do the rest."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from shardwise.errors import UsageError, did_you_mean
from shardwise.layout import Layout, Mesh, Part, Partial, Placement, Replicate, Shard
from shardwise.tensor.api import moved_to
from shardwise.tensor.attachment import attach, watch
from shardwise.tensor.comm.groups import current_rank
from shardwise.tensor.dispatch.draws import drawing
from shardwise.tensor.sharded import ShardedTensor, Sharding, plain, tag
from shardwise.tensor.transfer import copy_of

_SEQUENCE = 1  # in hidden states of shape [batch, sequence, hidden]


def apply_tensor_parallel(
    model: nn.Module,
    mesh: Mesh,
    placements: Mapping[str, Sequence[Placement]],
    *,
    local_modules: Sequence[nn.Module] = (),
    sequence_parallel: Sequence[str] = (),
    strict: bool = False,
) -> dict[str, Layout]:
    """Cuts each parameter down to this rank's part, in place. Returns their layouts by name.

    Parameters stay plain `nn.Parameter`s, with plain and fully reduced gradients. They show their
    layout only while a module of the model is running. Those that `placements` does not name are
    replicated, and those of `local_modules` are left alone and out of the result.

    `sequence_parallel` names an embedding and layers, between which hidden states are split along
    the sequence. The rules then keep them so, outside attention and the MLP.
    """
    skipped = {inner for module in local_modules for inner in module.modules()}
    owned = [
        (f"{prefix}.{name}".lstrip("."), module, name, parameter)
        for prefix, module in model.named_modules(remove_duplicate=False)
        if module not in skipped
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    layouts = _layouts([(path, parameter) for path, _, _, parameter in owned], mesh, placements)
    rank = current_rank(mesh, meta=all(parameter.is_meta for parameter in model.parameters()))
    entries = [model.get_submodule(path) for path in sequence_parallel]
    shardings = {
        path: Sharding.of(layout, rank, is_weight=True) for path, layout in layouts.items()
    }
    cut: set[int] = set()
    for path, module, name, parameter in owned:
        if not shardings[path].replicated:
            if id(parameter) not in cut:
                _cut(parameter, shardings[path])
                cut.add(id(parameter))
            attach(module, name, shardings[path])
    for module in model.modules():
        if module not in skipped:
            watch(module, strict=strict)
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(functools.partial(_settle, module in entries))
    for layer in entries:
        if not isinstance(layer, nn.Embedding):
            hook = functools.partial(_split_sequence, mesh, rank)
            layer.register_forward_pre_hook(hook, with_kwargs=True)
    for module in model.modules():  # a wrapper's `generate` calls that of the model inside
        is_model = module is model or hasattr(module, "generation_config")
        if is_model and hasattr(type(module), "generate"):
            vars(module)["generate"] = functools.partial(_generate, module, mesh, rank)
    return layouts


def _layouts(
    parameters: Sequence[tuple[str, Tensor]],
    mesh: Mesh,
    placements: Mapping[str, Sequence[Placement]],
) -> dict[str, Layout]:
    """All checked before anything is cut. Tied parameters share the layout that one is given."""
    by_name = dict(parameters)
    given: dict[int, tuple[str, Layout]] = {}
    for name, own in placements.items():
        if name not in by_name:
            raise UsageError(f"The model has no parameter {name!r}.{did_you_mean(name, by_name)}")
        try:
            layout = Layout(by_name[name].shape, mesh, own)
        except UsageError as error:
            raise UsageError(f"Parameter {name}: {error}") from None
        if any(isinstance(each, Partial) for each in layout.placements):
            raise UsageError(f"Parameter {name} cannot be {list(own)}. Use Shard or Replicate.")
        twin, twin_layout = given.setdefault(id(by_name[name]), (name, layout))
        if twin_layout != layout:
            raise UsageError(
                f"{twin} and {name} are one tied parameter, but are given the placements "
                f"{list(twin_layout.placements)} and {list(layout.placements)}. Make them equal."
            )
    return {
        name: given[id(each)][1] if id(each) in given else Layout.replicated(each.shape, mesh)
        for name, each in parameters
    }


def _cut(parameter: nn.Parameter, sharding: Sharding) -> None:
    """The object stays the same, so ties hold, and so does an optimizer that has not stepped."""
    whole, part = Part.whole(sharding.shape), sharding.layout.part(sharding.rank)
    grad, parameter.grad = parameter.grad, None
    parameter.data = copy_of(parameter.detach(), whole, part)
    parameter.grad = None if grad is None else copy_of(grad, whole, part)


def _settle(split_sequence: bool, module: nn.Module, args: Any, output: Tensor) -> Tensor:
    """Reduces an embedding once, rather than once for each op that reads the residual stream."""
    if not isinstance(output, ShardedTensor):
        return output
    settled = Shard(_SEQUENCE) if split_sequence and output.ndim == 3 else Replicate()
    placements = [settled if isinstance(each, Partial) else each for each in output.placements]
    return moved_to(output, placements, "embedding")


def _split_sequence(
    mesh: Mesh, rank: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """For hidden states that did not come from a split embedding."""
    hidden = args[0] if args else kwargs["hidden_states"]
    if not isinstance(hidden, ShardedTensor):
        hidden = tag(plain(hidden), Sharding.of(Layout.replicated(hidden.shape, mesh), rank))
    hidden = moved_to(hidden, [Shard(_SEQUENCE)] * mesh.ndim, "sequence_parallel")
    return ((hidden, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": hidden})


def _generate(model: Any, mesh: Mesh, rank: int, /, *args: Any, **kwargs: Any) -> Any:
    """Decoding sees whole logits and shared random numbers, so all ranks pick the same tokens."""
    device = next(model.parameters()).device
    with model.register_forward_hook(_whole_logits), drawing(mesh, rank, (), device, "generate"):
        return type(model).generate(model, *args, **kwargs)


def _whole_logits(model: nn.Module, args: Any, output: Any) -> None:
    if isinstance(getattr(output, "logits", None), ShardedTensor):
        output.logits = output.logits.full()
