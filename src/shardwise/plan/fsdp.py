"""What FSDP2 allocates and sends for a group of parameters. It refuses meta tensors itself."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shardwise.parallel.data_parallel import is_managed, shard_dim
from shardwise.plan.trace import Gradient, Weight
from shardwise.tensor.comm.transport import Collective

CAUSE = "fsdp"
_FP32 = torch.float32.itemsize


@dataclass
class Memory:
    """Bytes of tensors."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    buffers: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.buffers


class Ledger:
    """One rank's memory, now and at its fullest, and the collectives that FSDP2 has made."""

    def __init__(self, replicas: int) -> None:
        self.replicas = replicas
        self.now, self.peak = Memory(), Memory()
        self.collectives: Counter[Collective] = Counter()
        self.times = 1
        """How many passes the present one stands for."""
        self._kept = {"all_gather": 0, "reduce_scatter": 0}

    def watch(self, *, activations: int = 0, buffers: int = 0) -> None:
        """Notes the present moment, with that much more in use for an instant."""
        now = self.now
        if now.total + activations + buffers > self.peak.total:
            state = now.weights, now.gradients, now.optimizer
            self.peak = Memory(*state, now.activations + activations, now.buffers + buffers)

    def keep(self, kind: str, size: int) -> None:
        """FSDP2 holds the buffer of one collective of each kind until the next, to overlap it."""
        self.now.buffers += size - self._kept[kind]
        self._kept[kind] = size


class Unit:
    """The parameters that are gathered together: a layer's, its experts', or the stage's others."""

    def __init__(
        self, ledger: Ledger, weights: Sequence[Weight], axis: str, ranks: int, dtype: torch.dtype
    ) -> None:
        self._ledger, self._axis, self._ranks = ledger, axis, ranks
        self.managed = {w for w in weights if is_managed(w.stored, ranks)}
        self.own_gradients = [
            w.stored.nbytes for w in weights if w.trains and w not in self.managed
        ]
        """The bytes of each that FSDP2 does not sum over the replicas."""
        self._whole = self._reduced = self._reordered = 0
        for weight in weights:
            elements = self.shard_elements(weight)
            ledger.now.weights += elements * weight.stored.itemsize
            ledger.now.optimizer += weight.moments * elements * _FP32
            if weight in self.managed:
                itemsize = (dtype if weight.stored.is_floating_point() else weight.stored).itemsize
                self._whole += (gathered := elements * ranks * itemsize)
                self._reduced += elements * ranks * _FP32 * weight.trains
                self._reordered += bool(shard_dim(weight.stored, ranks)) * gathered
            elif weight.is_cast:
                ledger.now.weights += elements * dtype.itemsize
        self._widening = _FP32 // dtype.itemsize
        self._is_whole = self._is_arriving = self._has_shard_gradients = False
        self._fresh = self._accumulated = 0
        self._seen: set[Weight] = set()

    def prefetch(self) -> None:
        if self._is_whole or self._is_arriving or not self.managed:
            return
        self._is_arriving = True
        self._ledger.now.buffers += self._whole
        self.log_gather()

    def log_gather(self) -> None:
        if self.managed:
            self._log("all_gather", self._whole)

    def gather(self, *, forward: bool) -> None:
        if self._is_whole or not self.managed:
            return
        ledger = self._ledger
        self.prefetch()
        self._is_whole, self._is_arriving = True, False
        ledger.watch()
        if forward:
            ledger.keep("all_gather", 0)
        ledger.now.buffers += self._whole
        ledger.watch(buffers=self._reordered)
        ledger.now.buffers -= self._whole
        if forward:
            ledger.keep("all_gather", self._whole)

    def reshard(self) -> None:
        self._ledger.now.buffers -= self._whole * (self._is_whole or self._is_arriving)
        self._is_whole = self._is_arriving = False

    def receive(self, gradient: Gradient) -> None:
        """A gradient that finds one of its own dtype in `.grad` is added to it in place."""
        weight = gradient.weight
        if weight in self._seen:
            return
        self._seen.add(weight)
        if weight in self.managed:
            self._ledger.now.gradients += gradient.bytes
            self._fresh += gradient.bytes
        else:
            # That of a compute copy is widened for its master, and then freed.
            self._ledger.now.gradients += weight.stored.nbytes
            self._ledger.watch(activations=gradient.bytes * weight.is_cast)

    def accumulate(self) -> None:
        """Gradients that stay whole until the step ends are summed in fp32."""
        if self._widening == 1 or not self._fresh:
            return
        total = self._fresh * self._widening
        self._ledger.now.gradients += total - self._accumulated - self._fresh
        self._accumulated, self._fresh = total, 0
        self._seen -= self.managed

    def reduce(self) -> None:
        if self._accumulated:
            self.accumulate()
        ledger, whole = self._ledger, self._fresh + self._accumulated
        if not whole:
            return
        ledger.keep("reduce_scatter", self._reduced)
        ledger.watch()
        ledger.now.gradients -= whole
        shard = self._reduced // self._ranks
        ledger.watch(buffers=shard)
        ledger.now.gradients += 0 if self._has_shard_gradients else shard
        self._has_shard_gradients, self._fresh, self._accumulated = True, 0, 0
        self._seen -= self.managed
        self._log("reduce_scatter", self._reduced)

    def sum_over_replicas(self) -> None:
        ledger, shard = self._ledger, self._reduced // self._ranks
        if shard and ledger.replicas > 1:
            summed = Collective("all_reduce", shard, ("replica",), ledger.replicas, CAUSE, True)
            ledger.collectives[summed] += 1

    def shard_elements(self, weight: Weight) -> int:
        """With FSDP2's padding."""
        stored = weight.stored
        if weight not in self.managed:
            return stored.numel()
        length = stored.shape[shard_dim(stored, self._ranks)]
        return stored.numel() // length * math.ceil(length / self._ranks)

    def _log(self, kind: str, size: int) -> None:
        collective = Collective(kind, size, (self._axis,), self._ranks, CAUSE, kind != "all_gather")
        self._ledger.collectives[collective] += self._ledger.times
