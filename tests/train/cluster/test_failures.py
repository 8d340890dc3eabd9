"""What ranks under torchrun do when one is slow, refuses its input, fails or dies."""

import re
import signal
import socket
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise import compat
from shardwise.train.job.processes.diagnosis import Diagnosis
from shardwise.train.job.processes.links import _greeted, name_ranks
from shardwise.train.job.processes.worker import expandable_segments
from tests.train.cluster import hooks
from tests.train.cluster.forked import wait_until
from tests.train.common import DENSE, assert_same_trajectory, column

HOST = socket.gethostname()


def test_a_rank_that_prepares_for_longer_than_the_timeout_is_named_and_waited_for(
    shop, ranks, tmp_path
):
    slow = partial(hooks.while_preparing, {0: partial(hooks.wait_for, tmp_path / "go")})
    run = ranks(2, slow, timeout=4)
    wait_until(lambda: f"Waiting for rank 0 on {HOST} to fetch the model" in run.log(1))
    time.sleep(4.5)
    (tmp_path / "go").touch()
    assert run.finish() == [0, 0], run.log(1)
    assert_same_trajectory(tmp_path / "run", shop.baseline(shop.model(DENSE)))


@pytest.mark.parametrize("refuser", [pytest.param(0, marks=pytest.mark.exhaustive), 1])
def test_a_refusal_ends_the_rank_that_waits_and_the_one_that_still_prepares(ranks, refuser):
    busy = partial(hooks.while_preparing, {2: hooks.hang})
    run = ranks(3, busy, own={refuser: {"eval_data": "/absent.jsonl"}})
    assert run.finish() == [2, 2, 2]
    cause = "--eval-data /absent.jsonl does not exist"
    assert run.log(refuser).splitlines()[-1].startswith(f"error: {cause}")
    for rank in {0, 1, 2} - {refuser}:
        assert f"error: Rank {refuser} on {HOST} ended the run: {cause}" in run.log(rank)


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_death_while_preparing_ends_the_others(ranks, victim):
    run = ranks(3, partial(hooks.while_preparing, {victim: hooks.die, 2: hooks.hang}))
    assert run.finish() == [-signal.SIGKILL if rank == victim else 1 for rank in range(3)]
    for rank in {0, 1, 2} - {victim}:
        assert f"error: Rank {victim} on {HOST} died" in run.log(rank)


def test_a_lack_of_memory_is_told_to_all_even_to_a_rank_that_notices_nothing(ranks):
    actions = {1: hooks.allocate_too_much, 2: hooks.hang}
    run = ranks(3, partial(hooks.in_step_2, actions))
    assert run.finish() == [1, 1, 1]
    advice = "Rank 1 ran out of memory.*--recompute or --micro-batch 1 or --cp 2.*shardwise plan"
    for rank in range(3):
        assert re.search(advice, run.log(rank)) and "Traceback" not in run.log(rank)


@pytest.mark.exhaustive
def test_an_abort_after_the_timeout_is_a_stall(ranks):
    # As under NCCL, nothing raises. SIGKILL looks like SIGABRT from afar, and leaves no core file.
    actions = {0: hooks.hang, 1: partial(hooks.die, after=5)}
    run = ranks(2, partial(hooks.in_step_2, actions), timeout=4)
    assert run.finish() == [1, -signal.SIGKILL]
    assert "warning: No step has ended for 4 seconds" in run.log(0)
    assert re.search("error: The run stalled.* rank 1 on .* raise --timeout", run.log(0))


def test_an_interface_that_does_not_exist_is_named_on_every_rank(ranks):
    run = ranks(2, hooks.with_no_such_interface_on_rank_1)
    assert run.finish() == [1, 1]
    for rank in range(2):
        assert re.search(f"GLOO_SOCKET_IFNAME is absent0 .* {HOST} resolves to", run.log(rank))


@pytest.mark.exhaustive
def test_a_run_goes_on_unwatched_where_ranks_reach_only_torchruns_port(ranks):
    run = ranks(3, hooks.with_only_torchruns_port_open_to_rank_1, steps=1)
    assert run.finish() == [0, 0, 0]
    assert "warning: Rank 1 cannot reach port" in run.log(1)


@pytest.mark.exhaustive
def test_every_rank_of_a_group_that_the_user_started_passes_its_trial(ranks, tmp_path):
    run = ranks(2, partial(hooks.in_a_group_of_the_users_with_no_cache, tmp_path), steps=1)
    assert run.finish() == [0, 0], run.log(1)


def test_a_machine_without_the_shared_folder_is_found_before_step_1(ranks, tmp_path):
    run = ranks(2, own={1: {"out": tmp_path / "another"}})
    assert run.finish() == [2, 2]
    assert re.search("Rank 1 on .* does not see what the others write", run.log(0))
    assert column(tmp_path / "run", "step") == []


def test_ranks_with_other_validation_data_are_refused(shop, ranks):
    run = ranks(2, eval_data=shop.data, own={1: {"eval_data": shop.held_out}})
    assert run.finish() == [2, 2]
    assert "Ranks 0 and 1 differ in eval_data" in run.log(0)


@pytest.mark.parametrize("greeting", [b"GET / HTTP/1.1\r\n", b'["guess", 1, "a"]\n', b"7\n", b""])
def test_a_caller_without_the_token_is_dropped(greeting):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(greeting)
    assert _greeted(ours, "token") is None and ours.fileno() == -1


def test_ranks_are_named_in_spans():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([9, 0, 8, 10, 12]) == "ranks 0, 8-10, 12"


@pytest.mark.parametrize("layout", [{}, {"pp": 2}], ids=["alone", "pipeline"])
def test_without_torchrun_a_lack_of_memory_advises_what_the_run_does_not_do_yet(shop, layout):
    def objective(logprobs, _sample):
        hooks.allocate_too_much()

    with pytest.raises(sw.RunFailed, match=r"ran out of memory.* try --cp 2") as caught:
        shop.train(shop.model(DENSE), objective=objective, recompute=True, micro_batch=1, **layout)
    assert "Traceback" not in str(caught.value)


NCCL = "NCCL error in: NCCLUtils.cpp:77, unhandled error, NCCL version 2.27.5\nLast error:\n"


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2.00 GiB."), "shardwise plan"),
        (MemoryError(), "shardwise plan"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), "shardwise plan"),
        (dist.DistBackendError(f"{NCCL}Cuda failure 2 'out of memory'"), "shardwise plan"),
        (dist.DistBackendError(f"{NCCL}Bootstrap : no socket interface found"), "NCCL_SOCKET_"),
        (dist.DistBackendError(f"{NCCL}socketPollConnect: Connection timed out"), "NCCL_SOCKET_"),
        (dist.DistStoreError("wait timeout after 1800000ms, keys: /0"), "raise --timeout"),
        (ValueError("out of memory, or timed out"), "Rank 3 raised ValueError"),
    ],
)
def test_what_only_a_gpu_raises_names_its_fix(error, fix):
    assert fix in str(Diagnosis(1800).error(error, 3))


def test_an_abort_is_a_stall_only_after_the_timeout():
    soon, late = (Diagnosis(60).death("rank 1", -signal.SIGABRT, quiet) for quiet in (59, 120))
    assert soon.startswith("Rank 1 was killed by SIGABRT") and "--timeout" not in soon
    assert late.startswith("The run stalled") and "raise --timeout" in late


def test_a_gpus_segments_expand_unless_the_user_has_configured_the_allocator(monkeypatch):
    settings, real = [], compat.configure_allocator
    monkeypatch.setattr(compat, "configure_allocator", lambda x: (settings.append(x), real(x)))
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    with expandable_segments("cpu"), expandable_segments("cuda"):
        assert settings == ["expandable_segments:True"]
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64")
    with expandable_segments("cuda"):
        assert settings == ["expandable_segments:True", "expandable_segments:False"]
