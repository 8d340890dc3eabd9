"""Runs one op on sharded tensors: find the plan, move the operands, call, tag the results."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from shardwise import compat
from shardwise.compat import as_local_tensors
from shardwise.errors import UsageError
from shardwise.layout import Layout, Mesh
from shardwise.ops.attention.packing import Packing
from shardwise.rules import registry
from shardwise.rules.registry import Op, map_tensors, name_of
from shardwise.tensor.attachment import in_forward
from shardwise.tensor.dispatch.captured import refuse_captured
from shardwise.tensor.dispatch.draws import drawing
from shardwise.tensor.dispatch.planning import Plan, make_plan
from shardwise.tensor.dispatch.site import LocalSite
from shardwise.tensor.moves import Mirror, note_write, noticing_writes
from shardwise.tensor.sharded import ShardedTensor, Sharding, plain, tag
from shardwise.tensor.strictness import report_missing_rule

_MOST_PLANS = 8192
_plans: dict[tuple[Any, ...], Plan] = {}
registry.on_change.append(_plans.clear)

in_hook = ContextVar("in_hook", default=False)
"""A sharded tensor's gradient hook is running. autograd counts that as part of the next node."""


def execute(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    key: list[Any] = [op]
    operands: list[Tensor] = []
    with as_local_tensors():
        mirrored = _describe(args, key, operands)
        if kwargs:
            key += kwargs
            mirrored |= _describe(kwargs.values(), key, operands)
        try:
            plan = _plans.get(tuple(key))
        except TypeError:  # an argument that cannot be hashed
            plan, key = None, []
        if plan is not None and plan.direct and not (mirrored or compat.in_backward()):
            return _tag_all(plan, op(*args, **kwargs), operands)
    _refuse_unruled_backward(op, operands)
    if plan is None:
        plan = make_plan(op, args, kwargs)
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        if key:
            _plans[tuple(key)] = plan
    if plan.lacks_rule:
        report_missing_rule(op)
    with as_local_tensors():
        return _carry_out(plan, op, args, kwargs, operands)


def _describe(values: Any, key: list[Any], operands: list[Tensor]) -> bool:
    """Adds to `key` all that a plan depends on. True if an operand is a view of a mirror."""
    mirrored = False
    for value in values:
        kind = type(value)
        if kind is ShardedTensor:
            key += value._sharding, value.dtype
            operands.append(value)
            mirrored |= value._mirror is not None
        elif isinstance(value, Tensor):
            key += value.shape, value.dtype
            operands.append(value)
        elif isinstance(value, list | tuple):
            key += kind, len(value)
            mirrored |= _describe(value, key, operands)
        elif kind is slice:
            key += kind, value.start, value.stop, value.step
        elif kind is Packing:  # Tokens are never split, so no plan depends on the documents.
            key.append(kind)
        elif isinstance(value, dict):
            key += kind, tuple(value)
            mirrored |= _describe(value.values(), key, operands)
        else:
            key += kind, value
    return mirrored


def _carry_out(
    plan: Plan, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], operands: list[Tensor]
) -> Any:
    mirrors = [x._mirror for x in operands if isinstance(x, ShardedTensor) and x._mirror]
    for mirror in mirrors:
        mirror.refresh()
    inherited = len(mirrors)
    parts = [_prepare(plan, index, x, mirrors) for index, x in enumerate(operands)]

    def call() -> Any:
        remaining = iter(parts)
        local_args, local_kwargs = map_tensors(lambda _: next(remaining), (args, kwargs))
        if plan.lacks_rule:
            with noticing_writes(mirrors[inherited:]):
                return op(*local_args, **local_kwargs)
        if plan.declaration.unchecked and plan.split_axes:
            return refuse_captured(plan.name, parts, lambda: op(*local_args, **local_kwargs))
        return op(*local_args, **local_kwargs)

    with _randomness(plan, parts, kwargs) if plan.declaration.random else nullcontext():
        hook = plan.declaration.local
        result = hook(LocalSite(plan.geometry, parts, call)) if hook and plan.geometry else call()
    for index in plan.written:
        note_write(parts[index])
    for mirror in reversed(mirrors):
        mirror.publish()
    result = map_tensors(lambda out: _own(plan, out, parts, operands), result)
    result = _tag_all(plan, result, operands)
    for mirror in mirrors:
        map_tensors(functools.partial(_attach, mirror), result)
    return result


def _prepare(plan: Plan, index: int, x: Tensor, mirrors: list[Mirror]) -> Tensor:
    """The local tensor to hand to the op."""
    move, must_copy = plan.moves[index], plan.declaration.must_copy
    if index == 0 and must_copy and must_copy(x):
        x = x.clone(memory_format=torch.contiguous_format)
    if move and move.copies and index in plan.mirrored:
        mirrors.append(Mirror(x, move))
        return mirrors[-1].copy
    if move:
        x = move.shared(x)
    return plain(x) if isinstance(x, ShardedTensor) and (plan.opaque or _may_be_kept(x)) else x


def _may_be_kept(x: Tensor) -> bool:
    """Recomputation keeps such tensors as they are, and later expects their local shapes."""
    return not x.requires_grad and compat.in_backward()


def _own(plan: Plan, out: Tensor, parts: Sequence[Tensor], operands: Sequence[Tensor]) -> Tensor:
    """An op may return what it was handed. The caller must then get its operand, or a copy."""
    if plan.declaration.must_copy and plan.split_axes and out is operands[0]:
        return plain(out)  # another rank may have copied, and all must agree on what is new
    for index, (part, operand) in enumerate(zip(parts, operands, strict=True)):
        if out is not part or part is operand:
            continue
        if plan.declaration.writes is not None or plan.outputs is None:
            return operand
        if plan.moves[index]:
            return plain(out) if index in plan.mirrored else out.clone()
    return plain(out) if _may_be_kept(out) and all(out is not x for x in operands) else out


def _tag_all(plan: Plan, result: Any, operands: Sequence[Tensor]) -> Any:
    if plan.outputs is None:
        return map_tensors(lambda out: _tag(plan, out, None, operands), result)
    if isinstance(result, Tensor) and len(plan.outputs) == 1:
        return _tag(plan, result, plan.outputs[0], operands)
    count = len(registry.operands_of([result], {}))
    # Anything else that a user's function returns would be this rank's part, taken for the whole.
    none_is_fine = result is None or not plan.declaration.unchecked
    if count != len(plan.outputs) and (count or not none_is_fine):
        raise UsageError(
            f"{plan.name} returned {count} tensors, but its sharding rule has {len(plan.outputs)}."
        )
    shardings = iter(plan.outputs)
    return map_tensors(lambda out: _tag(plan, out, next(shardings), operands), result)


def _tag(plan: Plan, out: Tensor, sharding: Sharding | None, operands: Sequence[Tensor]) -> Tensor:
    for operand in operands:
        if out is operand:
            return out
    if plan.opaque and out.layout is not torch.strided:
        return out
    if plan.opaque and not (type(out) is Tensor and out.requires_grad):
        out = plain(out)  # the function may have kept it, as a cached constant
    if sharding is None:
        sharding = _replicated(out.shape, plan.mesh, plan.rank)
    elif out.shape != sharding.local_shape:
        raise UsageError(
            f"{plan.name} returned a part of shape {list(out.shape)} on rank {plan.rank}, but by "
            f"its sharding rule that should be {list(sharding.local_shape)}."
        )
    return tag(out, sharding)


@functools.lru_cache(maxsize=1024)
def _replicated(shape: torch.Size, mesh: Mesh, rank: int) -> Sharding:
    return Sharding.of(Layout.replicated(shape, mesh), rank)


def _attach(mirror: Mirror, out: Tensor) -> Tensor:
    if isinstance(out, ShardedTensor) and out.layout is torch.strided and mirror.holds(out):
        out._mirror = mirror
    return out


def _randomness(plan: Plan, parts: Sequence[Tensor], kwargs: Mapping[str, Any]) -> Any:
    device = torch.device(kwargs.get("device") or parts[0].device)
    return drawing(
        plan.mesh, plan.rank, plan.split_axes, device, plan.name, kwargs.get("generator")
    )


def _in_custom_backward() -> bool:
    """As opposed to a forward pass that such a backward method caused to be recomputed."""
    if torch.is_grad_enabled() or in_forward() or in_hook.get():
        return False
    return compat.in_python_backward()


def _refuse_unruled_backward(op: Op, operands: Sequence[Tensor]) -> None:
    """autograd hands a custom Function local gradients with no layout, which look replicated."""
    if not _in_custom_backward():
        return
    sharded = [x._sharding for x in operands if isinstance(x, ShardedTensor)]
    plain_ones = [x for x in operands if not isinstance(x, ShardedTensor) and x.ndim]
    if plain_ones and not all(sharding.replicated for sharding in sharded):
        raise UsageError(
            f"{name_of(op)} mixes a sharded tensor with a plain one in the backward pass of a "
            "custom autograd.Function. Give the function that calls its `apply` a rule "
            "with shardwise.declare_rule, so that it works on local parts throughout."
        )
