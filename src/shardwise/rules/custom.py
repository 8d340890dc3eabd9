"""Rules that users declare for their own functions."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from shardwise.errors import UsageError
from shardwise.layout.placement import REDUCTIONS
from shardwise.rules.declaration import Declaration, Site
from shardwise.rules.factors import (
    Dim,
    Dims,
    Factor,
    Reduction,
    broadcast_shape,
    broadcast_to,
    free,
)
from shardwise.rules.registry import Op, declares, map_tensors, name_of, operands_of


def declare_rule(
    signature: str | Callable[..., str],
    *,
    reduce: Mapping[str, str] | None = None,
    whole: Collection[str] = (),
    linear: Sequence[Sequence[int]] = (),
    random: bool = False,
) -> Callable[[Op], Op]:
    """A decorator that lets a function run on each rank's parts of sharded tensors.

        @declare_rule("... i, o i -> ... o", reduce={"i": "sum"})
        def project(x, weight): ...

    Args:
        signature: Names each dimension of the tensor arguments and of the results. Dimensions of
            one name are split together. `...` stands for leading dimensions, which broadcast,
            and a number for a dimension of that size, which is never split. It may also be a
            function that takes the call's arguments and returns such a string.
        reduce: For a name that the results lack, how the ranks' results combine: "sum", "max" or
            "min". Without it, that dimension is gathered first.
        whole: Names that must never be split.
        linear: Groups of tensor arguments, by position, in which the function is linear, so that
            a pending sum may pass: `[[0], [1]]` for a product and `[[0, 1]]` for a sum.
        random: The function draws random numbers.
    """
    reductions = dict(reduce or {})
    unsplit = set(whole.split() if isinstance(whole, str) else whole)
    if unknown := set(reductions.values()) - set(REDUCTIONS):
        raise UsageError(f"reduce={reduce!r}: {unknown.pop()!r} is not one of {REDUCTIONS}.")

    if len(set(reductions.values())) > 1:
        raise UsageError(f"reduce={reduce!r} mixes reductions, which do not commute. Use one.")

    def declare(op: Op, /, *args: Any, **kwargs: Any) -> Declaration:
        text = signature if isinstance(signature, str) else signature(*args, **kwargs)
        operands = operands_of(*_in_order(op, args, kwargs))
        parser = _Parser(f"The rule {text!r} of {name_of(op)}", reductions, unsplit)
        dims, outputs = parser.parse(text, operands)
        if any(not 0 <= index < len(operands) for group in linear for index in group):
            raise UsageError(f"linear={linear!r} must number tensor arguments, from 0.")
        groups = [[operands[index] for index in group] for group in linear]
        extremes = [factor for factor in parser.factors.values() if factor.reduce in ("max", "min")]
        hook = functools.partial(_with_extremes, extremes, outputs) if extremes else None
        named = dict(zip(operands, dims, strict=True))
        return Declaration(named, outputs, groups, unchecked=True, random=random, local=hook)

    def decorate(function: Op) -> Op:
        @functools.wraps(function)
        def dispatching(*args: Any, **kwargs: Any) -> Any:
            operands = operands_of(args, kwargs)
            if has_torch_function(operands):
                return handle_torch_function(dispatching, operands, *args, **kwargs)
            return function(*args, **kwargs)

        # torch's own functions and custom ops dispatch by themselves, under their own identity.
        declares(function, dispatching)(declare)
        return dispatching

    return decorate


def _with_extremes(extremes: Sequence[Factor], outputs: Sequence[Dims], here: Site) -> Any:
    """Of a pending max or min, only the ranks that hold the extreme get gradient."""
    remaining = iter(outputs)

    def pending(out: Tensor) -> Tensor:
        dims = next(remaining)
        reduced = [factor for factor in extremes if factor not in dims]
        if not (out.requires_grad and here.is_split(*reduced)):
            return out
        return here.pending_extreme(out, out.new_ones(()), reduced, str(reduced[0].reduce))

    return map_tensors(pending, here.call())


def _in_order(
    op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The arguments in the order of the function's parameters, however they were passed."""
    try:
        bound = inspect.signature(op).bind(*args, **kwargs)
    except ValueError:  # a built-in with no signature
        return args, kwargs
    return bound.args, bound.kwargs


class _Parser:
    def __init__(
        self, subject: str, reductions: Mapping[str, str], unsplit: Collection[str]
    ) -> None:
        self.subject, self.reductions, self.unsplit = subject, reductions, unsplit
        self.factors: dict[str, Factor] = {}

    def parse(
        self, text: str, operands: Sequence[Tensor]
    ) -> tuple[list[list[Dim]], list[list[Dim]]]:
        left, arrow, right = text.partition("->")
        terms = [term.split() for term in left.split(",")]
        if not arrow or len(terms) != len(operands):
            raise UsageError(
                f"{self.subject} must have one term for each of the call's {len(operands)} "
                'tensors, then "->" and the results, as in "m k, k n -> m n".'
            )
        leading = [self._read(term, operand) for term, operand in zip(terms, operands, strict=True)]
        if unknown := {*self.reductions, *self.unsplit} - self.factors.keys():
            raise UsageError(f"{self.subject} has no dimension named {unknown.pop()!r}.")
        batch = free(broadcast_shape(*leading))
        dims = [
            self._dims(term, broadcast_to(shape, batch))
            for term, shape in zip(terms, leading, strict=True)
        ]
        return dims, [self._dims(term.split(), batch) for term in right.split(",")]

    def _read(self, term: Sequence[str], operand: Tensor) -> tuple[int, ...]:
        """Learns the sizes of a term's names, and returns the shape under its `...`."""
        names = term[1:] if term[:1] == ["..."] else term
        extra = operand.ndim - len(names)
        if extra < 0 or (extra and names is term) or "..." in names:
            raise UsageError(
                f"{self.subject}: the term {' '.join(term)!r} does not fit a tensor of shape "
                f"{list(operand.shape)}. Separate names by spaces, and put `...` only first."
            )
        for name, size in zip(names, operand.shape[extra:], strict=True):
            reduce = cast(Reduction | None, self.reductions.get(name))
            unsplit = name in self.unsplit or names.count(name) > 1
            self.factors.setdefault(name, Factor(size, whole=unsplit, reduce=reduce))
        return tuple(operand.shape[:extra])

    def _dims(self, term: Sequence[str], batch: Sequence[Dim]) -> list[Dim]:
        dims: list[Dim] = []
        for name in term:
            if name == "...":
                dims += batch
            elif name.isdigit():
                dims.append(Factor(int(name), whole=True))
            elif name in self.factors:
                dims.append(self.factors[name])
            else:
                raise UsageError(
                    f"{self.subject}: no argument has {name!r}. Write its size instead."
                )
        return dims
