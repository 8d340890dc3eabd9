"""Differentiable collectives on plain local tensors, along one mesh axis or several.

`cause` is the name under which `record_collectives` lists them. Sizes are given for every rank
along the axes, in the mesh's row-major order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from shardwise.compat import as_local_tensors
from shardwise.errors import UsageError
from shardwise.layout import Mesh
from shardwise.tensor.comm.transport import Communicator

Axes = str | int | Sequence[str | int]
Transfer = Callable[[Tensor], Tensor]


class _Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, forward: Transfer, backward: Transfer, derivative: Transfer
    ) -> Tensor:
        ctx.transfers = backward, derivative
        # Detached, so that autograd never takes the result for a view and forbids writes to it.
        return forward(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        with as_local_tensors():  # a custom Function upstream may have returned a tagged tensor
            return with_adjoint(grad, *ctx.transfers), None, None, None


def with_adjoint(
    x: Tensor, forward: Transfer, backward: Transfer, derivative: Transfer | None = None
) -> Tensor:
    """`forward(x)`, whose gradient goes through `backward`.

    Second-order gradients go through `derivative`, the adjoint of `backward`. That is `forward`
    itself, if it is linear.
    """
    if unpack_dual(x).tangent is not None:
        raise UsageError(
            "A tensor with a forward-mode tangent cannot move between ranks. "
            "Use torch.autograd.functional.jvp, which works through backward passes."
        )
    if x.requires_grad and torch.is_grad_enabled():
        return _Adjoint.apply(x, forward, backward, derivative or forward)
    return forward(x)


def all_reduce(x: Tensor, mesh: Mesh, axes: Axes, *, cause: str = "all_reduce") -> Tensor:
    """Forward: the sum over ranks. Backward: the identity, for ranks that use the sum alike."""
    comm = Communicator.along(mesh, axes, cause)
    return x if comm.size == 1 else with_adjoint(x, comm.all_reduce, _same)


def fan_out(x: Tensor, mesh: Mesh, axes: Axes, *, cause: str = "fan_out") -> Tensor:
    """Forward: the identity. Backward: the sum, for ranks that each use `x` in their own way."""
    comm = Communicator.along(mesh, axes, cause)
    return x if comm.size == 1 else with_adjoint(x, _same, comm.reversed().all_reduce)


def all_gather(
    x: Tensor,
    mesh: Mesh,
    axes: Axes,
    sizes: Sequence[int],
    *,
    dim: int = 0,
    cause: str = "all_gather",
) -> Tensor:
    """Forward: every rank's `x`, joined along `dim`. Backward: a reduce-scatter."""
    comm = Communicator.along(mesh, axes, cause)
    if comm.size == 1:
        return x
    return with_adjoint(x, _gather(comm, sizes, dim), _scatter(comm.reversed(), sizes, dim))


def reduce_scatter(
    x: Tensor,
    mesh: Mesh,
    axes: Axes,
    sizes: Sequence[int],
    *,
    dim: int = 0,
    cause: str = "reduce_scatter",
) -> Tensor:
    """Forward: this rank's stretch along `dim` of the sum. Backward: an all-gather."""
    comm = Communicator.along(mesh, axes, cause)
    if comm.size == 1:
        return x
    return with_adjoint(x, _scatter(comm, sizes, dim), _gather(comm.reversed(), sizes, dim))


def all_to_all(
    x: Tensor,
    mesh: Mesh,
    axes: Axes,
    send: Sequence[int],
    receive: Sequence[int],
    *,
    cause: str = "all_to_all",
) -> Tensor:
    """Forward: `send[i]` rows go to rank i and `receive[i]` come from it. Backward: the reverse."""
    comm = Communicator.along(mesh, axes, cause)
    if comm.size == 1:
        return x
    return with_adjoint(
        x,
        lambda rows: comm.all_to_all(rows, send, receive),
        lambda rows: comm.reversed().all_to_all(rows, receive, send),
    )


def pending_extreme(x: Tensor, ties: Tensor, comm: Communicator, op: str) -> Tensor:
    """Forward: `x`, this rank's max or min of `ties` equal elements. Backward: those elements'
    share of the gradient, which all that equal the overall extreme divide evenly, as in torch.
    """
    value, back = x.detach().clone(), comm.reversed()

    def share(grad: Tensor) -> Tensor:
        winners = ties * (value == back.all_reduce(value, op))
        return (grad * winners / back.all_reduce(winners)).to(grad.dtype)

    return with_adjoint(x, _same, share, share)


def _same(x: Tensor) -> Tensor:
    return x


def _gather(comm: Communicator, sizes: Sequence[int], dim: int) -> Transfer:
    def gather(x: Tensor) -> Tensor:
        at = dim % x.ndim
        shapes = [(*x.shape[:at], size, *x.shape[at + 1 :]) for size in sizes]
        return torch.cat(comm.all_gather(x, shapes), dim)

    return gather


def _scatter(comm: Communicator, sizes: Sequence[int], dim: int) -> Transfer:
    return lambda x: comm.reduce_scatter(x.split(list(sizes), dim))
