"""When FSDP2 gathers and reduces, over the micro-batches of a step."""

import enum
import itertools
from collections.abc import Sequence

from torch import nn
from torch.distributed.fsdp import FSDPModule


class Unsharded(enum.IntEnum):
    """What a rank keeps whole from a step's first micro-batch to its last."""

    NOTHING = 0
    """Each micro-batch gathers the weights twice, and reduces their gradients."""
    WEIGHTS = 1
    """A step gathers once."""
    GRADIENTS = 2
    """And the weights. A step gathers once and reduces once."""


class FsdpSchedule:
    """Does nothing for a model that FSDP2 does not shard."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], kept: Unsharded) -> None:
        self._units, self._kept = _units_in(model), kept
        if not isinstance(model, FSDPModule):
            return
        # FSDP2's own prefetch relies on the host running ahead, which a read by the host prevents.
        # Only layers start one: experts that are recomputed take that for a forward pass.
        own = [_units_in(layer) for layer in dict.fromkeys(layers) if isinstance(layer, FSDPModule)]
        root: list[FSDPModule] = [model]
        for earlier, later in itertools.pairwise([root, *own]):
            earlier[0].set_modules_to_forward_prefetch(later)
        for later, earlier in itertools.pairwise([root, *reversed(own)]):
            later[0].set_modules_to_backward_prefetch(earlier)
        for unit in self._units if kept else ():
            unit.set_reshard_after_forward(False, recurse=False)
            # FSDP2 fails to defer the reduction of a unit never gathered, as a skipped layer is.
            unit.unshard()
            unit.reshard()

    def before_backward(self, *, is_last: bool) -> None:
        """Not for a pipeline, whose schedule keeps everything whole until the step ends."""
        reduces = is_last or self._kept < Unsharded.GRADIENTS
        for unit in self._units:
            unit.set_reshard_after_backward(is_last or not self._kept, recurse=False)
            unit.set_requires_gradient_sync(reduces, recurse=False)
            # Between replicas, whose links are the slowest, gradients travel once a step.
            unit.set_requires_all_reduce(is_last, recurse=False)

    def reshard(self) -> None:
        """After forward passes that have no backward pass."""
        for unit in self._units:
            unit.reshard()


def _units_in(module: nn.Module) -> list[FSDPModule]:
    """The outermost first."""
    return [inner for inner in module.modules() if isinstance(inner, FSDPModule)]
