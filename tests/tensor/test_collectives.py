import importlib
import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shardwise as sw
from shardwise.tensor.comm import collectives
from shardwise.tensor.comm.groups import _group_of, current_rank, device_mesh, process_group
from shardwise.tensor.comm.transport import record_collectives
from tests.pool import RankFailure, run


def _stages_make_groups_at_their_own_pace():
    rank = dist.get_rank()
    if rank < 2:
        process_group(sw.Mesh(tp=2, ranks=[1, 0]))
    mesh = sw.Mesh(a=2, b=2, ranks=[3, 1, 2, 0])
    gathered = collectives.all_gather(torch.tensor([rank]), mesh, "a", [1, 1])
    torch_mesh = device_mesh(mesh, "cpu")
    assert device_mesh(mesh, "cpu") is torch_mesh
    assert tuple(torch_mesh.get_coordinate()) == mesh.coordinate(rank)
    assert torch_mesh["b"].get_local_rank() == mesh.coordinate(rank)[1]
    return gathered.tolist()


def test_groups_follow_the_mesh_order_and_survive_a_new_world():
    for _ in range(2):
        assert run(4, _stages_make_groups_at_their_own_pace) == [[1, 0], [1, 0], [3, 2], [3, 2]]
        assert run(2, dist.get_world_size) == [2, 2]


def _uneven_collectives():
    mesh, rank, sizes = sw.Mesh(tp=3), dist.get_rank(), [2, 0, 1]
    whole = torch.arange(6.0).view(3, 2)
    x = whole.split(sizes)[rank].clone().requires_grad_()
    with record_collectives() as log:
        gathered = collectives.all_gather(x, mesh, "tp", sizes, cause="test")
        back = collectives.reduce_scatter(gathered * (rank + 1), mesh, "tp", sizes)
        sent = collectives.all_to_all(
            back, mesh, "tp", [0, len(x), 0], sizes if rank == 1 else [0] * 3
        )
        scale = torch.ones((), requires_grad=True)
        total = collectives.all_reduce(sent.sum() * collectives.fan_out(scale, mesh, 0), mesh, 0)
        total.backward()
    assert_close(gathered, whole)
    assert_close(sent, 6 * whole if rank == 1 else whole[:0])
    assert_close(x.grad, torch.full_like(x, 6))
    assert total.item() == scale.grad.item() == 90
    assert (log[0].kind, log[0].bytes, log[0].axes, log[0].op) == (
        "all_gather",
        24,
        ("tp",),
        "test",
    )
    assert (log[-1].kind, log[-1].op, log[-1].backward) == ("reduce_scatter", "test", True)


def test_uneven_collectives_and_their_gradients():
    run(3, _uneven_collectives)


def test_a_lone_process():
    assert current_rank(sw.Mesh(tp=1)) == 0
    assert collectives.all_reduce(torch.ones(()), sw.Mesh(tp=1), "tp") == 1
    assert not dist.is_initialized()
    with pytest.raises(sw.UsageError, match="torchrun --nproc-per-node 2"):
        current_rank(sw.Mesh(tp=2))


def _with_a_fake_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
    try:
        mesh = sw.Mesh(dp=2, tp=4)
        x = sw.shard_tensor(torch.empty(5, 2, device="meta"), mesh, [sw.Replicate(), sw.Shard(0)])
        groups = device_mesh(mesh, "cpu").get_all_groups()
        return x.local().shape, x.full().shape, list(map(dist.get_process_group_ranks, groups))
    finally:
        dist.destroy_process_group()


def test_one_process_can_play_any_rank():
    assert run(1, _with_a_fake_group) == [((1, 2), (5, 2), [[1, 5], [4, 5, 6, 7]])]


def _back_ends_of_subgroups():
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers "fake"
    dist.destroy_process_group()
    dist.init_process_group("cpu:gloo,cuda:fake", store=dist.HashStore(), rank=0, world_size=1)
    try:
        groups = [_group_of((0,), device_type) for device_type in ("cuda", "cpu")]
        return list(map(dist.get_backend, groups))
    finally:
        dist.destroy_process_group()


def test_a_group_for_the_gpus_builds_no_gloo_mesh():
    assert run(1, _back_ends_of_subgroups) == [["fake", "gloo"]]


def _joins_as_under_torchrun(port):
    rank = str(dist.get_rank())
    dist.destroy_process_group()
    launcher = {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    with mock.patch.dict(os.environ, launcher, TORCHELASTIC_USE_AGENT_STORE="True"):
        total = sw.shard_tensor(torch.arange(3), sw.Mesh(tp=2), [sw.Shard(0)]).sum().item()
    dist.destroy_process_group()
    return total


def test_the_launchers_group_is_joined_on_first_use():
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    assert run(2, _joins_as_under_torchrun, str(agent.port)) == [3, 3]


def _waits_for_a_rank_that_never_comes(store):
    rank = dist.get_rank()
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"(?i)timeout|timed out"):
            process_group(sw.Mesh(tp=2, ranks=[1, 0]))
    dist.destroy_process_group()


def test_new_groups_take_the_default_groups_timeout(tmp_path):
    run(2, _waits_for_a_rank_that_never_comes, tmp_path / "store", timeout=60)


def _one_fails_and_one_waits():
    if dist.get_rank() == 0:
        raise KeyError("lost")
    time.sleep(600)


def test_the_pool_reports_failures_and_hangs():
    with pytest.raises(RankFailure, match=r"(?s)rank 0: .*KeyError.*rank 1 hangs"):
        run(2, _one_fails_and_one_waits)
    assert run(2, dist.get_rank) == [0, 1]
