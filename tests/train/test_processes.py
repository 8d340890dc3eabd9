"""Signals, deaths and stalls, done to the real command from outside."""

import contextlib
import multiprocessing
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from shardwise.train.faults import RunFailed
from shardwise.train.job.processes.launch import launch
from tests.train.common import DENSE, MOE, assert_same_trajectory, column

LONG = {"steps": 60, "schedule": "constant", "warmup": 0}


class Command:
    def __init__(self, arguments, out, launcher=(), **popen):
        self.out = out
        self.process = subprocess.Popen(
            [sys.executable, *launcher, "-m", "shardwise", "train", *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **popen,
        )

    def wait_until(self, condition):
        while not condition():
            assert self.process.poll() is None, self.process.communicate()
            time.sleep(0.002)

    def wait_for_step(self, step):
        self.wait_until(lambda: len(column(self.out, "step")) >= step)

    def finish(self):
        """Every process of the run holds the pipes, so they close only when none is left."""
        self.stdout, self.stderr = self.process.communicate()
        return self.process.returncode


@pytest.fixture
def start(shop):
    commands = []

    def start(family, out=None, launcher=(), popen=None, **options):
        out = out or shop.new_folder()
        flags = shop.flags(shop.model(family), out, **options)
        commands.append(Command(flags, out, launcher, **(popen or {})))
        return commands[-1]

    yield start
    for command in commands:
        if command.process.poll() is None:
            for process in psutil.Process(command.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            command.process.kill()


def assert_resumes(shop, family, out):
    stop = len(column(out, "step")) + 2
    shop.train(shop.model(family), out, stop_at=stop, **LONG)
    expected = column(shop.baseline(shop.model(family), **LONG), "loss")[:stop]
    assert column(out, "loss") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("number", "send", "layout"),
    [
        (signal.SIGTERM, os.kill, {"dp": 2}),
        (signal.SIGINT, os.killpg, {"pp": 2}),  # As a terminal sends Ctrl-C.
        # As Slurm sends it.
        pytest.param(signal.SIGUSR1, os.killpg, {"dp": 2}, marks=pytest.mark.exhaustive),
        # As a terminal that closes sends it.
        pytest.param(signal.SIGHUP, os.killpg, {"dp": 2}, marks=pytest.mark.exhaustive),
        pytest.param(signal.SIGINT, os.kill, {}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_signal_saves_and_asks_to_be_run_again(shop, start, number, send, layout):
    command = start(DENSE, **LONG, **layout)
    command.wait_for_step(2)
    send(command.process.pid, number)
    assert command.finish() == 75, command.stderr
    assert "Traceback" not in command.stderr
    last = column(command.out, "step")[-1]
    assert [path.name for path in command.out.glob("checkpoints/*")] == [f"step-{last:08d}"]
    assert_resumes(shop, DENSE, command.out)


def test_kill_9_during_a_save_leaves_a_whole_checkpoint_no_lock_and_no_process(shop, start):
    command = start(MOE, ep=2, save_every=1, keep=1, **LONG)
    command.wait_until(lambda: any(command.out.glob("checkpoints/step-*")))
    command.wait_until(lambda: any(command.out.glob("checkpoints/.*.partial/new/rank-*")))
    command.process.kill()
    assert command.finish() == -signal.SIGKILL
    assert len(list(command.out.glob("checkpoints/step-*"))) >= 1
    assert_resumes(shop, MOE, command.out)
    assert not list(command.out.glob("checkpoints/.*")) + list(command.out.glob("**/*.damaged-*"))


def signal_rank_1(number):
    """A callback. Others' processes, such as a pool's, were there before the run's."""
    before = set(multiprocessing.active_children())

    def send(_metrics):
        workers = set(multiprocessing.active_children()) - before
        os.kill(sorted(workers, key=lambda each: int(each.name.rpartition("-")[2]))[1].pid, number)

    return send


def test_a_rank_that_dies_ends_the_run_and_is_named_first(shop):
    with pytest.raises(RunFailed, match=r"^Rank 1 was killed by SIGKILL.*--recompute[^\n]*$"):
        shop.train(shop.model(DENSE), dp=3, callbacks=signal_rank_1(signal.SIGKILL))


def test_a_stall_ends_at_the_timeout(shop):
    with pytest.raises(RunFailed, match="stalled: rank 0 waited 5 seconds"):
        shop.train(shop.model(DENSE), dp=2, timeout=5, callbacks=signal_rank_1(signal.SIGSTOP))


def test_a_write_that_the_system_refuses_ends_every_rank_cleanly(shop, start):
    out = shop.train(shop.model(DENSE), stop_at=2, **LONG)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    command = start(DENSE, out, popen={"preexec_fn": limit_file_size}, dp=2, stop_at=3, **LONG)
    assert command.finish() == 1
    assert "checkpoint of step 3" in command.stderr and "Traceback" not in command.stderr
    assert [path.name for path in out.glob("checkpoints/*")] == ["step-00000002"]
    assert column(out, "step") == [1, 2]
    assert_resumes(shop, DENSE, out)


def test_a_run_outlives_its_reader_its_temporary_files_and_under_nohup_a_hangup(
    shop, start, tmp_path
):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    popen = {
        "env": environment | {"TMPDIR": str(tmp_path)},
        "preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),
    }
    command = start(DENSE, popen=popen, dp=2, lora=2, **LONG)
    command.process.stdout.close()
    command.wait_for_step(2)
    shutil.rmtree(tmp_path)
    os.killpg(command.process.pid, signal.SIGHUP)
    assert command.finish() == 0 and "Traceback" not in command.stderr, command.stderr
    assert (command.out / "adapter/tokenizer.json").exists()
    assert len(column(command.out, "step")) == 60


def test_a_process_alone_saves_on_a_hangup_with_no_temporary_file(shop, start, tmp_path):
    command = start(DENSE, popen={"env": os.environ | {"TMPDIR": str(tmp_path)}}, **LONG)
    command.wait_for_step(2)
    shutil.rmtree(tmp_path)
    command.process.send_signal(signal.SIGHUP)
    assert command.finish() == 75, command.stderr
    assert_resumes(shop, DENSE, command.out)


def fail_on_rank_1():
    if dist.get_rank() == 1:
        raise ZeroDivisionError("the cause")
    dist.all_reduce(torch.zeros(1))


def test_a_rank_that_raises_ends_the_others_and_its_error_comes_first():
    with pytest.raises(RunFailed, match=r"^Rank 1 raised ZeroDivisionError: the cause"):
        launch(fail_on_rank_1, 3, device_type="cpu", timeout=600)


def two_agents(start, outs):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {"env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}}
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}"
    return [
        start(MOE, out, [*torchrun.split(), "--node-rank", str(node)], environment, ep=2)
        for node, out in enumerate(outs)
    ]


def test_two_torchrun_agents_train_as_one(shop, start):
    out = shop.new_folder()
    agents = two_agents(start, [out, out])
    assert [agent.finish() for agent in agents] == [0, 0], agents[0].stderr
    assert "dp=2" in agents[0].stdout and (out / "model" / "model.safetensors").exists()
    assert_same_trajectory(out, shop.baseline(shop.model(MOE)))
