"""Saving in the background: what is on the disk, and when, whatever befalls the run."""

import contextlib
import functools
import os
import resource
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardwise.checkpoint import Piece, open_training, write_rank
from shardwise.layout import Part
from shardwise.train.faults import RunFailed
from shardwise.train.job import entry, folder, loop
from shardwise.train.job.checkpoints import saving, snapshot
from shardwise.train.trainer import Trainer
from tests.train.common import (
    DENSE,
    assert_same_trajectory,
    assert_same_weights,
    column,
    name_of,
)

TWO = {"dp": 2}


def checkpoints(out):
    """With whatever else lies among them."""
    return sorted(path.name.replace("step-000000", "") for path in out.glob("checkpoints/*"))


def whole(out):
    return sorted(int(path.name[5:]) for path in out.glob("checkpoints/step-*"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def step_of(draft):
    return int(draft.parent.name.removeprefix(".step-").removesuffix(".partial"))


def train_rank_with(name, stand_in, rank, *arguments):
    owner = folder.shutil if name == "rmtree" else saving
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(snapshot, "host_memory", lambda: 1 << 50))
        if dist.get_rank() == rank % dist.get_world_size():
            real = getattr(owner, name)
            stack.enter_context(mock.patch.object(owner, name, functools.partial(stand_in, real)))
        return loop.train_rank(*arguments)


def on_rank(rank, name, stand_in):
    """In the runs inside, that rank calls `stand_in` with the real function and its arguments."""
    train_rank = functools.partial(train_rank_with, name, stand_in, rank)
    return mock.patch.object(entry, "train_rank", train_rank)


def slowly(write, *arguments):
    time.sleep(0.2)
    return write(*arguments)


@pytest.mark.parametrize("layout", [{}, TWO], ids=name_of)
def test_steps_go_on_beside_a_write_whose_bytes_are_those_of_its_own_step(shop, tmp_path, layout):
    out, go, done, seen = tmp_path / "run", tmp_path / "go", tmp_path / "done", {}

    def held_back(write, draft, *arguments):
        if step_of(draft) != 10:
            return write(draft, *arguments)
        wait_until(go.exists)
        try:
            return write(draft, *arguments)
        finally:
            done.touch()

    def watch(record):
        seen[step := record["step"]] = whole(out)
        if step == 12:
            go.touch()
            wait_until(done.exists)
        if step == 14:  # Before the next save, which would wait for this one.
            wait_until(lambda: checkpoints(out) == ["10"])
            seen["files"] = files(out)

    def files(run):
        paths = (path for path in run.glob("checkpoints/**/*") if path.is_file())
        return {path.relative_to(run): path.read_bytes() for path in paths}

    options = {"steps": 20, "save_every": 5, "keep": 1, "date": "2025-01-01", **layout}
    with on_rank(-1, "write_rank", held_back):
        shop.train(
            shop.model(DENSE), out, stop_at=15, callbacks=[watch], background_save=True, **options
        )
    assert seen[11] == seen[12] == [5]
    assert seen["files"] == files(shop.train(shop.model(DENSE), stop_at=10, **options))


def test_a_slow_save_is_waited_for_by_the_next_and_by_a_stop(shop):
    out, running = shop.new_folder(), []

    def alone(write, *arguments):
        running.append(len(list(out.glob("checkpoints/.*"))))
        return slowly(write, *arguments)

    with on_rank(0, "write_rank", alone):
        shop.train(shop.model(DENSE), out, save_every=1, keep=3, stop_at=3)
    assert running == [1, 1, 1] and checkpoints(out) == ["01", "02", "03"]


@pytest.mark.parametrize(
    ("options", "memory", "is_warned"),
    [({}, 1 << 50, False), ({"background_save": True}, 1 << 20, True)],
)
def test_with_a_callback_or_without_the_memory_a_step_waits(
    shop, capfd, options, memory, is_warned
):
    out, seen = shop.new_folder(), []
    options |= {"stop_at": 3, "save_every": 1, "callbacks": [lambda _: seen.append(whole(out))]}
    with (
        mock.patch.object(snapshot, "host_memory", lambda: memory),
        mock.patch.object(saving, "Snapshot", None),
    ):
        shop.train(shop.model(DENSE), out, **options)
    assert seen == [[], [1], [1, 2]]
    assert capfd.readouterr().err.count("will wait for each save") == is_warned


def test_a_snapshot_that_is_refused_ends_the_run_after_one_step_and_names_the_fix(shop):
    refused = mock.Mock(mmap=mock.Mock(side_effect=OSError("Cannot allocate memory")))
    with (
        mock.patch.object(saving, "lack_of_room", return_value=None),
        mock.patch.object(snapshot, "mmap", refused),
        pytest.raises(RunFailed, match=r"Cannot allocate memory.*--no-background-save"),
    ):
        shop.train(shop.model(DENSE), save_every=5)


def test_a_run_that_saves_only_at_its_end_takes_no_snapshot(shop):
    with mock.patch.object(saving, "Snapshot", None):
        assert whole(shop.train(shop.model(DENSE), save_every=2, stop_at=2)) == [2]


def test_a_write_that_one_rank_is_refused_stops_all_before_the_next_save(shop, tmp_path):
    out, failed = tmp_path / "run", tmp_path / "failed"

    def limited(write, draft, *arguments):
        if step_of(draft) == 8:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        try:
            return write(draft, *arguments)
        except OSError:
            failed.touch()
            raise

    def watch(record):
        wait_until(lambda: record["step"] < 9 or failed.exists())

    options = {"steps": 14, "save_every": 4, "keep": 1, **TWO}
    with (
        on_rank(1, "write_rank", limited),
        pytest.raises(RunFailed, match=r"^Could not write the checkpoint of step 8 .*too large"),
    ):
        shop.train(shop.model(DENSE), out, callbacks=[watch], background_save=True, **options)
    assert checkpoints(out) == ["04"] and column(out, "step")[-1] <= 10
    open_training(out).verify()


def test_a_kill_at_each_stage_of_a_save_loses_nothing(shop):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def in_the_file(write, draft, rank, pieces, count):
        return write(draft, rank, pieces, (lambda _: die()) if step_of(draft) == 4 else count)

    def before_the_rename(write, draft, *arguments, **keywords):
        write(draft, *arguments, **keywords)
        if step_of(draft) == 6:
            die()

    def while_pruning(remove, path, **keywords):
        if path.name == ".step-00000006.partial" and (path / "manifest.json").exists():
            (path / "manifest.json").unlink()
            die()
        remove(path, **keywords)

    model, out, options = shop.model(DENSE), shop.new_folder(), {"save_every": 2, "keep": 1, **TWO}
    for rank, name, stand_in, left in (
        (1, "write_rank", in_the_file, 2),
        (0, "write_manifest", before_the_rename, 4),
        (0, "rmtree", while_pruning, 8),
    ):
        with on_rank(rank, name, stand_in), pytest.raises(RunFailed, match="SIGKILL"):
            shop.train(model, out, **options)
        assert whole(out) == [left]
    shop.train(model, out, **options)
    assert checkpoints(out) == ["10"]
    assert_same_trajectory(out, shop.baseline(model, **TWO), rel=0)
    assert_same_weights(out, shop.baseline(model, **TWO), atol=0)


def test_a_save_is_completed_when_the_next_loss_is_not_finite(shop):
    out = shop.new_folder()
    with on_rank(1, "write_rank", slowly), pytest.raises(RunFailed, match="Step 2 gave a"):
        shop.train(shop.model(DENSE), out, lr=1e30, save_every=1, **TWO)
    assert checkpoints(out) == ["01"]


def press_ctrl_c_twice():
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("befall", "error", "left"),
    [(press_ctrl_c_twice, KeyboardInterrupt, ["01"]), (lambda: 1 / 0, ZeroDivisionError, ["02"])],
)
def test_an_error_waits_for_the_write_a_second_ctrl_c_does_not_and_no_thread_stays(
    shop, monkeypatch, befall, error, left
):
    model, out, train_step = shop.model(DENSE), shop.new_folder(), Trainer.train_step

    def step(trainer, dataset, number):
        return befall() if number == 3 else train_step(trainer, dataset, number)

    def endless(write, draft, rank, pieces, count):
        if step_of(draft) == 2 and error is KeyboardInterrupt:
            wait_until(lambda: count(0))
        return slowly(write, draft, rank, pieces, count)

    threads, started = set(threading.enumerate()), time.monotonic()
    monkeypatch.setattr(Trainer, "train_step", step)
    with on_rank(0, "write_rank", endless), pytest.raises(error):
        shop.train(model, out, save_every=1, keep=1)
    assert not [x for x in set(threading.enumerate()) - threads if not x.daemon]
    assert checkpoints(out) == left and time.monotonic() - started < 60


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_snapshot_writes_what_its_tensors_held(tmp_path, device):
    shapes = {(3,): torch.uint8, (): torch.float64, (5, 7): torch.bfloat16, (1100, 1001): torch.int}
    tensors = [
        torch.zeros(shape, dtype=dtype, device=device).t() for shape, dtype in shapes.items()
    ]
    pieces = [Piece(str(n), Part.whole(x.shape), x) for n, x in enumerate(tensors)]
    with contextlib.closing(snapshot.Snapshot(pieces, torch.device(device))) as memory:
        for _ in range(2):
            for tensor in tensors:
                tensor.random_(100)
            expected, copies = write_rank(tmp_path / "a", 0, pieces), memory.take(pieces)
            for tensor in tensors:
                tensor.zero_()
            assert write_rank(tmp_path / "b", 0, copies) == expected
            assert len({path.read_bytes() for path in tmp_path.glob("*/rank-*")}) == 1


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/job/task", {"job/memory.max": "4096", "job/task/memory.max": "max"}),
        ("4:memory:/job\n3:cpu:/", {"memory/job/memory.limit_in_bytes": "4096"}),
        ("4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_the_limit_of_a_job_or_a_container_counts_as_the_hosts_memory(tmp_path, groups, limits):
    assert snapshot.host_memory(tmp_path) > 1 << 30
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert snapshot.host_memory(tmp_path) == 4096
