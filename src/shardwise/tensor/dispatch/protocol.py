"""The calls that are about a tensor, not ops on its values: shapes, autograd, printing, copying."""

import functools
import inspect
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from shardwise import compat
from shardwise.compat import as_local_tensors
from shardwise.errors import UsageError
from shardwise.layout import Layout
from shardwise.rules.inference import gradient_layout
from shardwise.rules.registry import Op, is_torch, map_tensors, name_of, operands_of, spellings
from shardwise.tensor.api import local_in, local_part
from shardwise.tensor.dispatch.execute import execute, in_hook
from shardwise.tensor.moves import Move, as_sums, forget_moves
from shardwise.tensor.sharded import ShardedTensor, Sharding, implementations, plain, tag

_handlers: dict[Op, Callable[..., Any]] = {}


def torch_function(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # autograd saves tagged tensors, and hands them to the kernels of the backward pass.
    handler = _locally if compat.in_backward() and compat.in_kernel() else _handlers.get(op)
    if handler is not None:
        return handler(op, *args, **kwargs)
    if kwargs and "out" in kwargs and is_torch(op):
        return _into(op, *args, **kwargs)
    return execute(op, args, kwargs)


def _handles(*ops: Op) -> Callable[[Op], Op]:
    def register(handler: Op) -> Op:
        _handlers.update(dict.fromkeys(ops, handler))
        return handler

    return register


def _accessors(name: str) -> list[Op]:
    descriptor = getattr(Tensor, name)
    return [descriptor.__get__, descriptor.__set__, descriptor.__delete__]


_VALUE_PROPERTIES = ("T", "mT", "H", "mH", "data", "real", "imag")
_PROPERTIES = [
    accessor
    for name, member in inspect.getmembers(Tensor, inspect.isgetsetdescriptor)
    if name not in _VALUE_PROPERTIES
    for accessor in _accessors(name)
]
_ALIKE_ON_EVERY_RANK = """
    dim ndimension element_size get_device is_complex is_conj is_floating_point is_inference is_neg
    is_signed result_type requires_grad retain_grad register_post_accumulate_grad_hook dir _is_view
    _has_compatible_shallow_copy_type
"""
_ABOUT_LOCAL_MEMORY = """
    dim_order is_contiguous is_pinned is_set_to is_shared record_stream share_memory
    storage storage_offset stride untyped_storage _typed_storage
"""


@_handles(*_PROPERTIES, *spellings(_ALIKE_ON_EVERY_RANK), *spellings(_ABOUT_LOCAL_MEMORY))
def _locally(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    with as_local_tensors():
        return op(*args, **kwargs)


@_handles(_accessors("shape")[0], Tensor.size)
def _shape(op: Op, x: ShardedTensor, dim: int | None = None) -> Any:
    return x._sharding.shape if dim is None else x._sharding.shape[dim]


@_handles(Tensor.numel, Tensor.nelement, torch.numel)
def _numel(op: Op, input: ShardedTensor) -> int:
    return input._sharding.shape.numel()


@_handles(_accessors("nbytes")[0])
def _nbytes(op: Op, x: ShardedTensor) -> int:
    return x.numel() * x.itemsize


@_handles(Tensor.is_same_size, torch.is_same_size)
def _same_size(op: Op, input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape


@_handles(Tensor.__len__)
def _length(op: Op, x: ShardedTensor) -> int:
    if not x._sharding.shape:
        raise TypeError("len() of a 0-d tensor")
    return x._sharding.shape[0]


@_handles(Tensor.__repr__)
def _repr(op: Op, x: ShardedTensor, **options: Any) -> str:
    """Sends nothing, so that one rank alone, or a debugger, may print."""
    with as_local_tensors():
        stale = x._mirror is not None and x._mirror.is_stale
    if x._sharding.replicated and not stale:
        return repr(plain(x))
    local = "<its base has changed: print .full() on every rank>" if stale else repr(plain(x))
    return (
        f"ShardedTensor(shape={list(x.shape)}, mesh={x.mesh}, placements={x.placements},\n"
        f"local={local})"
    )


@_handles(Tensor.data_ptr)
def _address(op: Op, x: ShardedTensor) -> int:
    """Whoever asks, such as safetensors or a kernel, goes on to read `x.shape` elements there."""
    if not x._sharding.replicated:
        raise UsageError(
            f"A tensor with placements {x.placements} has no data_ptr, because this rank holds "
            "only a part of it. Use `.full()` on every rank for the whole, or `.local()`."
        )
    return x.local().data_ptr()


@_handles(Tensor.__format__)
def _format(op: Op, x: ShardedTensor, spec: str) -> str:
    return object.__format__(x, spec) if x.ndim or x.is_meta else format(x.item(), spec)


@_handles(Tensor.__deepcopy__)
def _deepcopy(op: Op, x: ShardedTensor, memo: dict[int, Any]) -> Tensor:
    copy = tag(x.local().detach().clone().requires_grad_(x.requires_grad), x._sharding)
    if isinstance(x, nn.Parameter):
        return nn.Parameter(copy, x.requires_grad)
    if x.is_leaf and x.grad is not None:
        copy.grad = x.grad.clone()
    return copy


@_handles(Tensor.__reduce_ex__)
def _pickle(op: Op, x: ShardedTensor, protocol: int) -> Any:
    if not x._sharding.replicated:
        raise UsageError(
            f"A tensor with placements {x.placements} cannot be saved or pickled, because this "
            "rank holds only a part of it. Call `.full()` on every rank, and save that."
        )
    return x.local().detach().requires_grad_(x.requires_grad).__reduce_ex__(protocol)


@_handles(
    *(getattr(Tensor, f"{name}_") for name in ("as_strided", "resize", "resize_as", "set")),
    *(getattr(Tensor, f"{name}_") for name in ("squeeze", "unsqueeze", "t", "transpose")),
    *(Tensor.swapaxes_, Tensor.swapdims_),
)
def _reshape_in_place(op: Op, /, *args: Any, **kwargs: Any) -> None:
    raise UsageError(
        f"{name_of(op)} would change the shape or the memory of a sharded tensor in place. "
        "Use the form that returns a new tensor."
    )


@_handles(_accessors("data")[1])
def _set_data(op: Op, x: ShardedTensor, value: Tensor) -> None:
    part = local_in(value.detach(), x._sharding, "data")
    _locally(op, x, part)
    if x._stored_grad is not None:
        x._stored_grad.data = part
    forget_moves(x)
    x._mirror = None


@_handles(_accessors("data")[0])
def _get_data(op: Op, x: ShardedTensor) -> Tensor:
    """Unlike torch's, it shares the version counter, by which stale moved copies are noticed."""
    return x.detach()


@_handles(Tensor.__getitem__, Tensor.__setitem__)
def _subscript(op: Op, x: Tensor, index: Any, *value: Any) -> Any:
    """Plans are cached by the bounds of slices, so those must be Python's own integers."""

    def resolved(entry: Any) -> Any:
        if not isinstance(entry, slice):
            return _number(entry) if isinstance(entry, Integral) else entry
        return slice(_number(entry.start), _number(entry.stop), _number(entry.step))

    index = tuple(map(resolved, index)) if type(index) is tuple else resolved(index)
    return _execute_or_call(op, (x, index, *value), {})


@_handles(*spellings("view reshape unflatten expand repeat narrow select split chunk topk"))
def _with_sizes(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """A size may be given as a tensor, but the rule needs its value."""
    sizes = map_tensors(_number, args[1:])
    return _execute_or_call(op, (*args[:1], *sizes), kwargs)


def _number(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if value.ndim else value.item()
    return int(value) if isinstance(value, Integral) and not isinstance(value, int) else value


def _execute_or_call(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("out") is not None:
        return _into(op, *args, **kwargs)
    if any(isinstance(x, ShardedTensor) for x in operands_of(args, kwargs)):
        return execute(op, args, kwargs)
    return op(*args, **kwargs)


def _into(op: Op, /, *args: Any, out: Any, **kwargs: Any) -> Any:
    results = _execute_or_call(op, args, kwargs)
    if out is None:
        return results
    for target, result in zip(_listed(out), _listed(results), strict=True):
        if not torch.can_cast(result.dtype, target.dtype):
            raise UsageError(
                f"The {result.dtype} result of {name_of(op)} does not fit out= of {target.dtype}."
            )
        if target.shape != result.shape:
            target.resize_(result.shape)
        target.copy_(result)
    return out


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value]


# Within autograd, the gradient of a pending value's gradient is a pending sum. The user's is whole,
# like that of any replicated tensor. These two convert, and do nothing at first order.


def _from_autograd(local: Tensor, of: Sharding) -> ShardedTensor:
    whole, pending = _gradient_layouts(of)
    if pending:
        local = Move.between(whole.layout, pending, of.rank, "grad").backward(local)
    return tag(plain(local), whole)


def _to_autograd(grad: Tensor, of: Sharding, cause: str) -> Tensor:
    whole, pending = _gradient_layouts(of)
    local = local_in(grad, whole, cause)
    return Move.between(pending, whole.layout, of.rank, cause).backward(local) if pending else local


@functools.lru_cache(maxsize=1024)
def _gradient_layouts(of: Sharding) -> tuple[Sharding, Layout | None]:
    """That of the gradient, and that of the gradient's gradient if it differs."""
    whole = gradient_layout(of.layout)
    return Sharding.of(whole, of.rank), None if whole == of.layout else as_sums(of.layout)


def _as_gradient_of(x: Any, local: Tensor | None) -> Tensor | None:
    if local is None or not isinstance(x, ShardedTensor):
        return local
    return _from_autograd(local, x._sharding)


@_handles(_accessors("grad")[0], _accessors("_grad")[0])
def _get_grad(op: Op, x: ShardedTensor) -> Tensor | None:
    stored = _locally(op, x)
    # Reentrant recomputation returns this to autograd, which must only ever see local gradients.
    if stored is None or (compat.in_python_backward() and not in_hook.get()):
        return stored
    grad = _from_autograd(stored, x._sharding)
    grad._stored_grad = stored
    return grad


@_handles(Tensor.detach_, torch.detach_)
def _detach_in_place(op: Op, input: ShardedTensor) -> Tensor:
    """`x.grad` only shows what autograd stores, which is what `zero_grad` means to detach."""
    stored = input._stored_grad
    if stored is None:
        return _locally(op, input)
    _locally(op, stored)
    return input.detach()


@_handles(_accessors("grad")[1], _accessors("_grad")[1])
def _set_grad(op: Op, x: ShardedTensor, grad: Tensor | None) -> None:
    _locally(op, x, None if grad is None else _to_autograd(grad, x._sharding, "grad"))


@_handles(Tensor.register_hook)
def _register_hook(op: Op, x: ShardedTensor, hook: Callable[[Tensor], Tensor | None]) -> Any:
    sharding = x._sharding

    def on_local(local: Tensor | None) -> Tensor | None:
        outside = in_hook.set(True)
        try:
            replaced = None if local is None else hook(_from_autograd(local, sharding))
        finally:
            in_hook.reset(outside)
        return None if replaced is None else _to_autograd(replaced, sharding, "register_hook")

    return _locally(op, x, on_local)


# A backward pass must start from untagged tensors, and not inside `as_local_tensors`: whatever it
# recomputes would inherit that, and take every part for a whole.


@_handles(Tensor.backward)
def _backward_method(op: Op, x: Tensor, gradient: Tensor | None = None, **options: Any) -> None:
    torch.autograd.backward(x, gradient, **options)


@_handles(torch.autograd.backward)
def _backward(
    op: Op, tensors: Any, grad_tensors: Any = None, *, inputs: Any = None, **options: Any
) -> None:
    for x in inputs or ():
        if isinstance(x, ShardedTensor):
            x.retain_grad()  # as torch does for a tensor, but not for its edge
    edges = _edges(inputs) if inputs else None
    op(*_roots(tensors, grad_tensors), inputs=edges, **options)


@_handles(torch.autograd.grad)
def _grad(
    op: Op,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    *,
    materialize_grads: bool = False,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    if options.get("is_grads_batched"):
        raise UsageError("is_grads_batched=True does not work on sharded tensors. Use a loop.")
    roots, seeds = _roots(outputs, grad_outputs)
    options["allow_unused"] = options.get("allow_unused") or materialize_grads
    grads = op(roots, _edges(inputs), seeds, **options)
    if materialize_grads:
        grads = [
            torch.zeros_like(plain(x)) if grad is None else grad
            for x, grad in zip(inputs, grads, strict=True)
        ]
    return tuple(map(_as_gradient_of, inputs, grads))


def _edges(inputs: Any) -> Any:
    return map_tensors(
        lambda x: _locally(get_gradient_edge, x) if isinstance(x, ShardedTensor) else x,
        _listed(inputs),
    )


def _roots(outputs: Any, grads: Any) -> tuple[list[Any], list[Tensor | None]]:
    listed = _listed(outputs)
    given = [None] * len(listed) if grads is None else _listed(grads)
    with torch.enable_grad():
        roots = [local_part(x) if isinstance(x, ShardedTensor) else x for x in listed]
    return roots, [_seed(x, grad) for x, grad in zip(listed, given, strict=True)]


def _seed(output: Any, grad: Tensor | None) -> Tensor | None:
    if not isinstance(output, ShardedTensor):
        return grad.full() if isinstance(grad, ShardedTensor) else grad
    if grad is None:
        if output.numel() != 1:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        return torch.ones_like(plain(output))
    if compat.in_python_backward() and not isinstance(grad, ShardedTensor):
        return grad  # reentrant recomputation passes on the local gradient that it was given
    return _to_autograd(grad, output._sharding, "backward")


implementations.update(__torch_function__=torch_function)
