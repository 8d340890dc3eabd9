"""What goes wrong in a forked rank. Each takes the rank last."""

import os
import signal
import time

import torch

from shardwise.checkpoint.export import Export
from shardwise.checkpoint.hf import folder as hf
from shardwise.train.job import entry
from shardwise.train.job.processes import links, watch
from shardwise.train.trainer import Trainer

SHARD_BYTES = 50_000


def before(owner, name, action):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (action(*args), real(*args, **kwargs))[1])


def while_preparing(actions, rank):
    links._FIRST_LINE_SECONDS = 0
    if rank in actions:
        before(entry, "prepare_run", lambda *_: actions[rank]())


def in_step_2(actions, rank):
    watch._GRACE_SECONDS = 1
    if rank in actions:
        before(Trainer, "train_step", lambda _, _data, step: step == 2 and actions[rank]())


def while_exporting(actions, rank):
    hf.SHARD_BYTES = SHARD_BYTES
    before(Export, "write", lambda _, _folder, names, *__: print("wrote", *names, flush=True))
    if rank in actions:
        before(Export, "write", lambda *_: actions[rank]())


def with_other_shards_on_rank_1(rank):
    while_exporting({}, rank)
    hf.SHARD_BYTES += 30_000 * (rank == 1)


def with_no_such_interface_on_rank_1(rank):
    watch._GRACE_SECONDS, watch._SETTLE_SECONDS = 1, 0
    if rank == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"


def with_only_torchruns_port_open_to_rank_1(rank):
    def refuse(*_):
        raise ConnectionRefusedError(111, "Connection refused")

    if rank == 1:
        links._CONNECT_SECONDS, links.socket.create_connection = 0, refuse


def in_a_group_of_the_users_with_no_cache(folder, rank):
    os.environ["SHARDWISE_CACHE"] = str(folder / f"cache-{rank}")
    torch.distributed.init_process_group("gloo")


def in_small_shards(function):
    hf.SHARD_BYTES = SHARD_BYTES
    return function()


def hang():
    """As a rank that waits in NCCL, it notices no closed connection."""
    time.sleep(600)


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def die(number=signal.SIGKILL, after=0):
    time.sleep(after)
    os.kill(os.getpid(), number)


def allocate_too_much(*_):
    torch.empty(1 << 60, dtype=torch.uint8)


def fill_the_disk():
    raise OSError(28, "No space left on device")
