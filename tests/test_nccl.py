"""The replay under NCCL's rules, on programs that gloo runs to their end.

Every run of several processes in `tests/train` goes through it too.
"""

import copy

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.tensor.comm.groups import process_group
from shardwise.train.unsharded import kept_unsharded
from tests.nccl import Call, faults_under_nccl, recorded
from tests.plan.real_runs import new_trainer, spec_of
from tests.pool import run


def wait(works):
    for work in works:
        work.wait()


def exchange(peer):
    ops = (dist.isend, dist.irecv)
    return dist.batch_isend_irecv([dist.P2POp(op, torch.zeros(2), peer) for op in ops])


def sound(rank):
    dist.all_reduce(torch.zeros(2))
    if rank < 2:
        wait(exchange(1 - rank))
        (dist.recv if rank else dist.send)(torch.zeros(2), 1 - rank)
    dist.all_to_all_single(torch.zeros(3 * rank), torch.zeros(3), [rank] * 3, [0, 1, 2])


def both_send_first(rank):
    if rank < 2:
        wait([dist.isend(torch.zeros(2), 1 - rank), dist.irecv(torch.zeros(2), 1 - rank)])


def a_batch_meets_single_calls(rank):
    dist.all_reduce(torch.zeros(2))
    if rank == 0:
        wait(exchange(1))
    if rank == 1:
        wait([dist.irecv(torch.zeros(2), 0), dist.isend(torch.zeros(2), 0)])


def a_first_batch_leaves_out_a_rank(rank):
    if rank < 2:
        wait(exchange(1 - rank))


def tags_reorder_messages(rank):
    if rank == 0:
        wait([dist.isend(torch.zeros(2), 1, tag=tag) for tag in (1, 2)])
    if rank == 1:
        wait([dist.irecv(torch.zeros(2), 0, tag=tag) for tag in (2, 1)])


def groups_in_another_order(rank):
    groups = [None, process_group(sw.Mesh(ranks=[0, 1], dp=2))] if rank < 2 else [None]
    groups = groups[::-1] if rank else groups
    wait([dist.all_reduce(torch.zeros(2), group=group, async_op=True) for group in groups])


def dtypes_differ(rank):
    dist.all_reduce(torch.zeros(2, dtype=torch.int32 if rank else torch.float32))


def operations_differ(rank):
    dist.all_reduce(torch.zeros(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)


def a_tensor_has_gaps(rank):
    dist.all_reduce(torch.zeros(4)[::2])


def on_each_rank(program):
    return recorded(program, dist.get_rank())[1]


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        (sound, None),
        (both_send_first, "would hang"),
        (a_batch_meets_single_calls, "would hang"),
        (a_first_batch_leaves_out_a_rank, "would hang"),
        (tags_reorder_messages, "would be taken for"),
        (groups_in_another_order, "would hang"),
        (dtypes_differ, "ranks disagree"),
        (operations_differ, "ranks disagree"),
        (a_tensor_has_gaps, "not contiguous"),
    ],
)
def test_a_fault_that_gloo_forgives_is_caught(program, fault):
    faults = faults_under_nccl(run(3, on_each_rank, program)[0])
    assert bool(faults) == bool(fault) and all(fault in each for each in faults), faults


def a_step(spec):
    trainer, rows = new_trainer(spec, kept_unsharded(spec, None))
    trainer.train_step(rows, 1)


def test_every_call_of_a_real_step_matters():
    spec = spec_of("mixtral", {"num_hidden_layers": 2}, 16, pp=2, ep=2, batch=4, micro_batch=1)
    _, logs = run(4, recorded, a_step, spec)[0]
    assert not faults_under_nccl(logs)
    calls = [event for event in logs[0] if isinstance(event, Call)]
    kinds = " ".join(call.kind for call in calls).replace("_", "")
    assert all(kind in kinds for kind in ("allgather", "reducescatter", "alltoall", "send"))
    for call in calls:
        without = [event for event in logs[0] if getattr(event, "call", event) is not call]
        assert faults_under_nccl([without, *logs[1:]]), call
    logs = copy.deepcopy(logs)
    next(event for event in logs[0] if getattr(event, "splits", None)).splits[1][1] += 1
    assert "all-to-all's sizes" in faults_under_nccl(logs)[0]
