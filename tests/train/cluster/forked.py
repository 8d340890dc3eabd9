"""Ranks of `shardwise train` as torchrun would start them, but forked, which takes no time."""

import datetime
import multiprocessing
import os
import socket
import sys
import time

import torch.distributed as dist

from shardwise.cli.main import main
from shardwise.train.job.processes.launch import warm_up


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


class Ranks:
    """One for each list of flags. Each first calls `hook(rank)`, and none is ended by an agent."""

    def __init__(self, folder, flags, hook=None):
        listener = socket.create_server(("127.0.0.1", 0))
        port, limit = listener.getsockname()[1], datetime.timedelta(seconds=60)
        self._store = dist.TCPStore(
            "127.0.0.1", port, None, True, limit, False, master_listen_fd=listener.detach()
        )
        shared = os.environ | {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "WORLD_SIZE": str(len(flags)),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
        warm_up()
        self._logs, self.processes = [folder / f"rank-{n}.log" for n in range(len(flags))], []
        for rank, (own, log) in enumerate(zip(flags, self._logs, strict=True)):
            log.write_text("")
            arguments = rank, shared | {"RANK": str(rank)}, own, log, hook
            process = multiprocessing.get_context("forkserver").Process(target=_run, args=arguments)
            process.start()
            self.processes.append(process)

    def log(self, rank):
        return self._logs[rank].read_text()

    def finish(self):
        wait_until(lambda: not any(each.is_alive() for each in self.processes))
        return [each.exitcode for each in self.processes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def _run(rank, environment, flags, log, hook):
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if hook:
        hook(rank)
    sys.argv = ["shardwise", "train", *flags]
    main()
