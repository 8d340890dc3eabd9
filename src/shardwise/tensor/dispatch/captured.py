"""Catches a declared function that trains a tensor which is not among its arguments.

No rule covers such a tensor, so each rank would leave it one term of its gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from shardwise.errors import UsageError
from shardwise.rules import operands_of
from shardwise.tensor.moves import version


def refuse_captured(name: str, parts: Sequence[Tensor], call: Callable[[], Any]) -> Any:
    """`call()`, whose results must reach every autograd leaf by way of `parts`."""
    if not torch.is_grad_enabled():
        return call()
    tracked = [part for part in parts if part.requires_grad]
    seen: set[Any] = {None, *(get_gradient_edge(part).node for part in tracked)}
    versions = list(map(version, tracked))
    result = call()
    if versions != list(map(version, tracked)):
        return result  # a write through a view goes round that view's node
    waiting: list[Any] = [out.grad_fn for out in operands_of([result], {})]
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        if (leaf := getattr(node, "variable", None)) is not None and not node.next_functions:
            raise UsageError(
                f"{name} uses a tensor of shape {list(leaf.shape)} that requires grad and is not "
                "among its arguments, so no rule sums that gradient over the ranks. Pass it as an "
                "argument, with a term in the rule."
            )
        seen.add(node)
        waiting += (parent for parent, _ in node.next_functions)
    return result
