"""The time model: its parts, torch's own schedule, and runs that others have published."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.pipelining import ScheduleInterleaved1F1B

from shardwise.parallel.dims import ParallelDims
from shardwise.parallel.fsdp_schedule import Unsharded
from shardwise.plan import schedule
from shardwise.plan.machine import Machine
from shardwise.plan.routing import busiest_load
from shardwise.plan.timing.loads import Loads
from shardwise.plan.timing.step import step_times
from shardwise.plan.trace import Tracer
from shardwise.tensor.comm.transport import Collective
from tests.plan.published_runs import RUNS
from tests.plan.real_runs import spec_of

WIDE = {"hidden_size": 2048, "intermediate_size": 1024, "num_attention_heads": 16}
WIDE |= {"num_key_value_heads": 16}
# The manual reports these two as misses.
MISSED = (RUNS[7], RUNS[11])


def seconds(kind, ranks, stride, size=10**9):
    figures = {"latency": 0, "node_bandwidth": 100, "network_bandwidth": 10, "switch_size": 16}
    rates = Machine(devices=1024, **figures).rates("bf16")
    return rates.seconds(Collective(kind, size, ("x",), ranks, "", False), stride)


def test_the_cost_of_a_collective():
    assert seconds("all_reduce", 4, 1) == pytest.approx(1.5 / 100)
    assert seconds("all_gather", 4, 8) == pytest.approx(0.75 / 10 + 3 * 9.6e-6)
    assert seconds("all_gather", 8, 4) == pytest.approx(0.875 / 20 + 3 * 9.6e-6 + 4 * 3.4e-6)
    assert seconds("send", 2, 16) == pytest.approx(1 / 10)
    assert seconds("all_to_all", 8, 1) == pytest.approx(0.875 / 100)
    assert seconds("all_to_all", 16, 1) == pytest.approx(0.5 / 10)


def test_a_long_ring_pays_for_each_step_and_for_leaving_its_switch():
    assert seconds("all_gather", 1024, 1, size=0) == pytest.approx(127 * 9.6e-6 + 896 * 3.4e-6)
    assert seconds("all_reduce", 128, 1) == pytest.approx(2 * 127 / 128 / 80)
    assert seconds("all_reduce", 256, 1) == pytest.approx(2 * 255 / 256 / 40)


def times_of(family, sizes, seq_len):
    spec = spec_of(family, sizes, seq_len, batch=1, dtype="bf16", device="cuda")
    loads = Loads.of(Tracer(spec).trace(spec), spec.compute_dtype)
    return step_times(spec, loads, Unsharded.NOTHING, Machine().rates("bf16"))


def test_the_host_counts_only_where_the_device_would_wait_for_it():
    short, long = (times_of("llama", WIDE, seq_len) for seq_len in (16, 2**15))
    assert short["host"] > 0.5 * sum(short.values())
    assert long["host"] < 0.02 * sum(long.values())


def test_the_same_work_on_more_experts_pays_for_their_weights_and_idle_rows():
    sizes, rates = WIDE | {"num_hidden_layers": 2}, Machine().rates("bf16")
    few, many = (times_of("mixtral", sizes | {"num_local_experts": n}, 4096) for n in (4, 128))
    weights = 2 * 124 * 3 * 2048 * 1024
    # Forward and backward each multiply half a tile of rows for nothing, and read the weights.
    idle, moved = 2 * 2 * 64 * weights, (2 + 2 + 12) * weights
    assert many["compute"] - few["compute"] == pytest.approx(idle / rates.grouped_matmul, rel=0.05)
    assert many["memory"] - few["memory"] == pytest.approx(moved / rates.memory, rel=0.05)


def test_the_bytes_of_a_layer_are_those_of_its_kernels():
    """In hidden states, with an MLP half as wide, and as many key heads as heads."""
    spec = spec_of("llama", WIDE, 1024, batch=1, dtype="bf16", device="cuda")
    moved = Tracer(spec).trace(spec).layers[1].forward.work.bytes / (1024 * 2048 * 2)
    norms, projections, rotations, attention, sums, mlp, gate = 4, 8, 4, 4, 6, 4.5, 1.5
    counted = norms + projections + rotations + attention + sums + mlp + gate
    assert moved == pytest.approx(counted, rel=0.01)


@pytest.mark.parametrize("ep", [2, 8, 64])
def test_the_busiest_load_is_the_mean_of_drawn_ones(ep):
    loads = 1 + 0.5 * torch.randn(4000, ep, 128 // ep, generator=torch.Generator().manual_seed(0))
    drawn = loads.mean(dim=2).amax(dim=1).mean().item()
    assert busiest_load(128, ep, 0.5) == pytest.approx(drawn, rel=0.01)


@pytest.mark.parametrize(
    ("pp", "vp", "micro_batches"), [(2, 2, 4), (3, 4, 5), (4, 4, 32), (2, 8, 18), (3, 5, 24)]
)
def test_the_interleaved_order_and_its_gathers_are_torchs(pp, vp, micro_batches):
    stages = tuple(range(at, at + 1) for at in range(pp * vp))
    dims = ParallelDims(1, 1, 1, 1, stages, 1, micro_batches, vp=vp)
    sizes = {"group_size": pp, "group_rank": 0, "num_stages": pp * vp, "submod": None}
    own = [SimpleNamespace(stage_index=at, is_last=False, **sizes) for at in range(0, pp * vp, pp)]
    names = {"F": "FORWARD", "B": "BACKWARD", "UNSHARD": "GATHER", "REDUCE_GRAD": "REDUCE"}
    for rank, actions in ScheduleInterleaved1F1B(
        own, micro_batches
    ).pipeline_order_with_comms.items():
        named = (
            (names.get(each.computation_type.value), each.stage_index // pp) for each in actions
        )
        theirs = [(schedule.Action[name], stage) for name, stage in named if name]
        gathers = Counter(stage for action, stage in theirs if action is schedule.Action.GATHER)
        assert schedule.gathers(dims, rank) == [gathers[stage] for stage in range(vp)]
        if micro_batches < 2 * pp + 1:
            ours = schedule.shortened(dims, rank)
            assert [each for each in ours if each[0] is not schedule.Action.RESHARD] == theirs


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(run, id=f"{at}-{run.model}", marks=[pytest.mark.exhaustive] * (at != 3))
        for at, run in enumerate(RUNS)
        if run not in MISSED
    ],
)
def test_a_published_step_takes_within_a_quarter_of_the_planned_time(run):
    assert run.estimate().seconds == pytest.approx(run.seconds, rel=0.25)
