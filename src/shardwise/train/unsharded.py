"""How much a rank can afford to keep unsharded through a step, to save FSDP2's traffic.

The rule reads shapes alone, never free memory. So all ranks and the planner agree, and a resumed
run sums its gradients in the same order.
"""

import math

from shardwise.layout import Shard
from shardwise.model.structure import within
from shardwise.parallel.fsdp_schedule import Unsharded
from shardwise.train.spec import TrainSpec

CPU_BYTES = 4 * 2**30
"""What a process counts on where there is no GPU: ranks share the host's memory."""
_SHARE = 0.75  # The rest is for the loss, temporaries and NCCL.
_SAVED_A_LAYER = 24  # In hidden states. A dense layer saves about 18, and one with experts more.
_FP32 = 4


def kept_unsharded(spec: TrainSpec, gpu_bytes: int | None) -> Unsharded:
    """`gpu_bytes` is all the memory of the smallest GPU, or None on CPUs."""
    if spec.dims.pp > 1:  # torch's schedule decides, and keeps both for three stages.
        return Unsharded.GRADIENTS
    shards, weights, gradients = _parameter_bytes(spec)
    room = _SHARE * (gpu_bytes or CPU_BYTES) - shards - _activation_bytes(spec)
    if room < weights:
        return Unsharded.NOTHING
    return Unsharded.WEIGHTS if room < weights + gradients else Unsharded.GRADIENTS


def _parameter_bytes(spec: TrainSpec) -> tuple[float, float, float]:
    """On a rank: all state when sharded, and what whole weights and whole gradients would add."""
    dims, lora, itemsize = spec.dims, spec.lora, spec.compute_dtype.itemsize
    shards = weights = gradients = 0.0
    for name, shape in spec.shapes.items():
        trained, frozen = (0, shape.numel()) if name in spec.frozen else (shape.numel(), 0)
        if lora and name in lora.targets:
            trained = sum(map(math.prod, lora.factor_shapes(name, shape).values()))
        size = held.encoding.bytes_per_element if (held := spec.quantized.get(name)) else itemsize
        if within(name, spec.experts):
            parts, ranks = dims.ep * dims.etp, dims.expert_shards
        else:
            parts, ranks = dims.tp if isinstance(spec.table.get(name), Shard) else 1, dims.shards
        # A trained weight has a master, a gradient and two moments.
        shards += (4 * _FP32 * trained + size * frozen) / (parts * ranks)
        if ranks > 1:
            weights += (itemsize * trained + size * frozen) / parts
            gradients += _FP32 * trained / parts
        elif itemsize < _FP32:
            shards += itemsize * trained / parts
    return shards, weights, gradients


def _activation_bytes(spec: TrainSpec) -> float:
    dims, options, layers = spec.dims, spec.options, spec.sizes.layers
    states = layers + _SAVED_A_LAYER if options.recompute else layers * _SAVED_A_LAYER
    splits = dims.cp * (dims.tp if options.sequence_parallel else 1)
    tokens = dims.micro_batch * spec.seq_len / splits
    return states * tokens * spec.sizes.hidden * spec.compute_dtype.itemsize
