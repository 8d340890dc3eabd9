"""Mixed precision for the parameters that FSDP2 does not shard, and so does not cast."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.ops import memory


class ComputeCopies:
    """Copies of master weights in the dtype of the computation.

    Outside `in_use` the modules hold their masters, so loading, saving and the optimizer never see
    a copy. Gradients add up in the masters' `.grad`, in the masters' dtype.
    """

    def __init__(
        self, model: nn.Module, masters: Collection[nn.Parameter], dtype: torch.dtype
    ) -> None:
        self._copies: dict[Tensor, nn.Parameter] = {
            master: _copy_of(master, dtype) for master in masters
        }
        # A tied weight has several places, and one copy.
        self._places = [
            (module, name, parameter)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if parameter in self._copies
        ]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Refreshes the copies and swaps them in. Backward passes belong inside too."""
        if self._copies:
            with torch.no_grad():
                compat.foreach_copy_(list(self._copies.values()), list(self._copies))
        self._put(self._copies)
        try:
            yield
        finally:
            self._put({})

    def _put(self, replacements: Mapping[Tensor, nn.Parameter]) -> None:
        for module, name, master in self._places:
            compat.swap_parameter(module, name, replacements.get(master, master))


def _copy_of(master: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
    copy = nn.Parameter(torch.empty_like(master, dtype=dtype), master.requires_grad)
    if master.requires_grad:
        copy.register_post_accumulate_grad_hook(functools.partial(_hand_over, master))
    return copy


def _hand_over(master: nn.Parameter, copy: Tensor) -> None:
    """Each gradient moves as soon as it is complete, so a whole model's never exist in 16 bits."""
    grad, copy.grad = copy.grad, None
    if grad is None:
        return
    if (total := master.grad) is None:
        master.grad = memory.empty_like(grad, master.dtype).copy_(grad)
    else:
        total.add_(grad)
