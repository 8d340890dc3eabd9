"""Real steps on real processes, watched by torch's profiler and at the process group."""

import bisect
import gc
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode

from shardwise import compat
from shardwise.parallel.fsdp_schedule import Unsharded
from shardwise.plan.replay import replay
from shardwise.plan.trace import Tracer
from shardwise.tensor.comm.transport import record_collectives
from shardwise.train.options import TrainOptions
from shardwise.train.trainer import Trainer
from shardwise.train.trials.rows import FullRows
from shardwise.train.trials.trial import tried_spec
from shardwise.train.unsharded import kept_unsharded
from tests.models import tiny_config
from tests.pool import run

_STEP, _STEPS = "a measured step", 3
_GLOO = ("gloo:", "c10d::")

# For each op of c10d: our name for it, and which argument is the whole tensor.
_KINDS = {
    "c10d::_allgather_base_": ("all_gather", 0),
    "c10d::_reduce_scatter_base_": ("reduce_scatter", 1),
    "c10d::allreduce_": ("all_reduce", 0),
    "c10d::alltoall_base_": ("all_to_all", 1),
    "c10d::send": ("send", 0),
}


class Comparison(NamedTuple):
    predicted_peak: int
    peak: int
    predicted_calls: Counter
    calls: Counter


def spec_of(family, sizes, seq_len, **options):
    usual = {"steps": 9, "warmup": 0, "lr": 1e-5, "batch": 8, "device": "cpu"}
    options = TrainOptions(**usual | options)
    return tried_spec(tiny_config(family, **sizes), options, seq_len)


def new_trainer(spec, kept):
    """With random weights, and keeping unsharded what it is told to."""
    with mock.patch("shardwise.train.trainer.kept_unsharded", return_value=kept):
        trainer = Trainer(spec, dist.get_rank(), torch.device("cpu"))
    for index, held in enumerate(trainer.local_shards):
        # Replicas must agree, or ranks would route differently.
        torch.manual_seed(index)
        if held.local.is_floating_point():
            held.local.normal_(held.local.ndim == 1, 0.05)
        else:
            held.local.zero_()
    rows, vocabulary = spec.options.batch, spec.sizes.vocabulary
    return trainer, FullRows(rows, spec.seq_len, vocabulary, packed=True)


class _Wire(TorchDispatchMode):
    """Every call of c10d. Those of our own transport are taken as it logs them, without padding."""

    def __init__(self, log):
        super().__init__()
        self.calls, self._log = Counter(), log

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with compat.as_local_tensors():
            if func.namespace == "c10d" and func.name() != "c10d::recv_":
                kind, position = _KINDS[func.name()]
                tensor = args[position][0] if isinstance(args[position], list) else args[position]
                (group, *_) = (x for x in args if isinstance(x, torch.ScriptObject))
                ranks = 2 if kind == "send" else dist.ProcessGroup.unbox(group).size()
                size = self._log.pop().bytes if self._log else tensor.nbytes
                self.calls[kind, size, ranks] += 1
            return func(*args, **(kwargs or {}))


def watch_steps(spec, kept=Unsharded.GRADIENTS):
    """This rank's peak of tensor memory, and how often a step made each (kind, bytes, ranks)."""
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        trainer, rows = new_trainer(spec, kept)
        trainer.train_step(rows, 1)
        for step in range(2, 2 + _STEPS):
            with record_function(_STEP):
                trainer.train_step(rows, step)
    with record_collectives() as log, _Wire(log) as wire:
        trainer.train_step(rows, 2 + _STEPS)
    assert not log
    return _peak(profiler.profiler.kineto_results.experimental_event_tree()), wire.calls


def _peak(events):
    """The most bytes that the CPU allocator had handed out at once, weights included.

    The profiler misses a tensor's end if one of gloo's threads drops it last. That only ever adds,
    so a block ends at the latest when its place is reused, and the lowest step counts.
    """
    starts, sizes, total, peaks = [], {}, 0, Counter()
    for _, step, address, size in sorted(_allocations(events)):
        first, stop = (bisect.bisect_left(starts, at) for at in (address, address + max(size, 1)))
        if size > 0 and first and starts[first - 1] + sizes[starts[first - 1]] > address:
            first -= 1
        total -= sum(sizes.pop(start) for start in starts[first:stop])
        starts[first:stop] = [address] * (size > 0)
        if size > 0:
            sizes[address] = size
            total += size
        peaks[step] = max(peaks[step], total)
    del peaks[0]
    assert len(peaks) == _STEPS
    return min(peaks.values())


def _allocations(events, step=0, in_gloo=False):
    """gloo copies whole tensors for its own use, which NCCL does not. Those are left out."""
    for event in events:
        if event.name == "[memory]":
            fields = event.extra_fields
            yield event.start_time_ns, step, fields.ptr, 0 if in_gloo else fields.alloc_size
        inner = event.start_time_ns if event.name == _STEP else step
        yield from _allocations(event.children, inner, in_gloo or event.name.startswith(_GLOO))


def compare(spec, kept=None):
    """For each place in the pipeline: the prediction, the first rank's calls and the top peak."""
    dims, trace = spec.dims, Tracer(spec).trace(spec)
    kept = kept_unsharded(spec, None) if kept is None else kept
    ranks, group = run(dims.mesh.size, watch_steps, spec, kept), dims.mesh.size // dims.pp
    for stage in range(dims.pp):
        peaks, calls = zip(*ranks[stage * group : (stage + 1) * group], strict=True)
        predicted, counts = replay(spec, trace, stage, kept), Counter()
        for each, count in predicted.collectives(dims.micro_batches).items():
            counts[each.kind, each.bytes, each.ranks] += count
        yield Comparison(predicted.memory.total, max(peaks), counts, calls[0])
