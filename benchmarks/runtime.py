"""The time that a sharded tensor adds to each small op, against DTensor's.

The ops are elementwise and send nothing, so one process plays rank 0 of a fake group of two.
"""

import torch
import torch.distributed as dist
from torch.distributed import tensor as dt
from torch.nn import functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwise as sw
from benchmarks import harness

OPS, REPEATS, LOCAL_SHAPE = 20, 50, (8, 16)


def twenty_ops(x, y):
    for _ in range(2):
        x = F.silu(x * y + 1)
        x = torch.rsqrt(x.pow(2) + y.exp())
        x = x.sin() / 3 - y
    return x


def steps(wrap):
    x, y = (wrap(torch.randn(LOCAL_SHAPE)).requires_grad_() for _ in range(2))
    seed = wrap(torch.ones(LOCAL_SHAPE))

    def run():
        for _ in range(REPEATS):
            twenty_ops(x, y).backward(seed)

    return run


def main():
    parser = harness.parser(__doc__)
    parser.set_defaults(threads=1, rounds=15)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    ours, theirs = sw.Mesh(tp=2), dt.init_device_mesh("cpu", (2,))
    shape = (2 * LOCAL_SHAPE[0], LOCAL_SHAPE[1])
    contenders = {
        "plain tensor": steps(lambda local: local),
        "DTensor": steps(lambda local: dt.DTensor.from_local(local, theirs, [dt.Shard(0)])),
        "Shardwise": steps(lambda local: sw.from_local(local, ours, [sw.Shard(0)], shape)),
    }
    seconds = harness.take_turns(contenders, options.rounds)
    each = {name: harness.median(times) / (OPS * REPEATS) * 1e6 for name, times in seconds.items()}
    added = {name: time - each["plain tensor"] for name, time in each.items()}
    rows = [
        {
            "tensor": name,
            "us per op": each[name],
            "added us": added[name],
            "share of DTensor's": added[name] / added["DTensor"],
        }
        for name in contenders
    ]
    harness.report({f"{OPS} elementwise ops, forward plus backward": rows}, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
