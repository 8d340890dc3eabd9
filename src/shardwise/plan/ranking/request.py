"""What a plan is asked for."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from shardwise.plan.machine import Machine
from shardwise.train.options import TrainOptions

DEGREES = ("dp", "replicas", "cp", "tp", "pp", "vp", "ep")
CHOICES = (*DEGREES, "sequence_parallel", "micro_batch", "recompute")
"""The options that the search sets, unless the user has."""


@dataclass(frozen=True)
class Request:
    options: TrainOptions
    seq_len: int
    machine: Machine
    given: frozenset[str]
    """The names of the options that the user has set."""

    def with_options(self, **values: Any) -> "Request":
        options = dataclasses.replace(self.options, **values)
        return dataclasses.replace(self, options=options, given=self.given | set(values))

    @property
    def batch(self) -> int:
        """Left out, it gives every device a row."""
        batch = self.options.batch
        return batch if "batch" in self.given else max(batch, self.machine.devices)
