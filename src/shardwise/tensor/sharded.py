"""The sharded tensor. It is the local autograd tensor itself, tagged with a layout.

A gradient is always the logical one: split like its tensor, and whole, the same on every rank,
along axes where the tensor is replicated or pending.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from shardwise.compat import PARAMETER_MARK, as_local_tensors
from shardwise.layout import Layout, Mesh, Placement, Replicate

implementations: dict[str, Callable[..., Any]] = {}
"""Of ShardedTensor's methods. They all need the class, so the modules above this one add them."""


class Sharding:
    """A layout as one rank sees it. Interned, so that the key of a cached plan hashes fast."""

    __slots__ = ("__weakref__", "is_weight", "layout", "local_shape", "rank", "replicated", "shape")
    _interned: ClassVar[weakref.WeakValueDictionary[object, "Sharding"]] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self, layout: Layout, rank: int, is_weight: bool) -> None:
        self.layout, self.rank = layout, rank
        self.is_weight = is_weight  # a parameter, or made of parameters alone: it wins conflicts
        self.shape = torch.Size(layout.shape)
        self.local_shape = layout.part(rank).local_shape
        self.replicated = all(isinstance(each, Replicate) for each in layout.placements)

    @classmethod
    def of(cls, layout: Layout, rank: int, is_weight: bool = False) -> "Sharding":
        key = layout, rank, is_weight
        sharding = cls._interned.get(key)
        if sharding is None:
            sharding = cls._interned[key] = cls(*key)
        return sharding

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharding.of, (self.layout, self.rank, self.is_weight)


class ShardedTensor(Tensor):
    """A tensor spread over a mesh. Its shape, and the result of every op, are those of the whole.

    Every rank of the mesh must run the same ops on it in the same order.
    """

    _sharding: Sharding
    _mirror: Any = None  # a `moves.Mirror`, on a view of a tensor that was moved
    _stored_grad: Tensor | None = None  # on what `.grad` returns: the tensor that autograd holds

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return implementations["__torch_function__"](func, args, kwargs or {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name == PARAMETER_MARK and value:
            self._sharding = Sharding.of(self._sharding.layout, self._sharding.rank, is_weight=True)
        super().__setattr__(name, value)

    @property
    def mesh(self) -> Mesh:
        return self._sharding.layout.mesh

    @property
    def placements(self) -> list[Placement]:
        return list(self._sharding.layout.placements)

    def local(
        self,
        placements: Sequence[Placement] | None = None,
        *,
        grad_placements: Sequence[Placement] | None = None,
    ) -> Tensor:
        """This rank's part, as a plain tensor that shares its memory.

        Along an axis that does not split the tensor, every rank must send back the whole
        gradient. If they send terms of it, say so with `Partial()` in `grad_placements`.
        With `placements` it is resharded first, and the two make one collective backward.
        """
        return implementations["local"](self, placements, grad_placements)

    def full(self) -> Tensor:
        """The whole value, as a plain tensor. Every rank must ask, and use it alike."""
        return implementations["full"](self)

    def to_dtensor(self) -> Tensor:
        """The same value as a `torch.distributed.tensor.DTensor`."""
        return implementations["to_dtensor"](self)


def layout_of(tensor: Tensor) -> Layout | None:
    """The layout of a sharded tensor, or None for a plain one."""
    return tensor._sharding.layout if isinstance(tensor, ShardedTensor) else None


def whole(x: Tensor) -> Tensor:
    """`x.full()`, for a tensor that may be plain already."""
    return x.full() if isinstance(x, ShardedTensor) else x


def tag(fresh: Tensor, sharding: Sharding) -> ShardedTensor:
    """Turns a tensor that nobody else holds into a sharded one.

    `as_subclass` would make a view, on which FSDP2's backward hooks get lost.
    """
    tagged: Any = fresh
    tagged._sharding = sharding
    tagged.__class__ = ShardedTensor
    return tagged


def plain(tensor: Tensor) -> Tensor:
    """A new, untagged tensor with the same memory and autograd history."""
    with as_local_tensors():
        return tensor[...]
