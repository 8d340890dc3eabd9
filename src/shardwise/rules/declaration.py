"""What an op says about itself, for one call's arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from shardwise.rules.factors import Dim, Dims, Factor


class Site(Protocol):
    """One rank's view of one call, which the runtime hands to a rule's hook."""

    def __call__(self, operand: Any) -> Any:
        """This rank's part of a declared operand. Anything else comes back as it is."""

    def call(self) -> Any:
        """The op on the local parts, with its other arguments unchanged."""

    def spans(self, dim: Dim) -> tuple[range, ...]:
        """The indices of a dimension that this rank holds, in order."""

    def size(self, dim: Dim) -> int:
        """How many those are."""

    def is_split(self, *dims: Dim) -> bool:
        """Whether any is split. The answer is the same on every rank."""

    def reduce(self, x: Tensor, factors: Sequence[Factor], op: str = "sum") -> Tensor:
        """`x` combined over the ranks that split the factors. Only a sum is differentiable."""

    def pending_extreme(
        self, x: Tensor, ties: Tensor, factors: Sequence[Factor], op: str
    ) -> Tensor:
        """`x`, a local max or min of `ties` equal elements, given its share of the gradient."""


@dataclass(frozen=True)
class Declaration:
    """Operands are named by the tensors that the declaring function was called with. Those are
    meta tensors with the global shapes, and an absent operand (None, a number) may stand anywhere.
    """

    operands: Mapping[Any, Dims]
    """Each operand's dimensions. One that is left out is replicated."""
    outputs: Sequence[Dims] | None
    """None if their number and shapes depend on the data. They are then replicated."""
    linear: Sequence[Sequence[Any]] = ()
    """Groups of operands that the op is linear in. A pending sum passes if all of a group are."""
    copies: bool = False
    """The op only copies a group's values, so a pending max or min passes too."""
    addends: Sequence[Any] = ()
    """Operands added to the result, which must count once if the result is a pending sum."""
    unread: Sequence[Any] = ()
    """Operands whose values do not matter, which are therefore never reduced."""
    writes: Tensor | None = None
    unchecked: bool = False
    """Nothing is known of its side effects: it may write, or return views of, any operand."""
    view: bool = False
    """The outputs may share memory with the first operand."""
    must_copy: Callable[[Tensor], bool] | None = None
    """Given the first operand's local part: whether one device would have had to copy."""
    random: bool = False
    local: Callable[[Site], Any] | None = None
    """The hook that replaces the op on each rank, where its call depends on the rank."""


REPLICATED = Declaration({}, None)
"""For an op that needs every operand whole."""
