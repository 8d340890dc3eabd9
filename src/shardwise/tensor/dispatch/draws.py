"""Random numbers: replicas draw alike and shards differently, however the ranks were seeded.

Everything derives from torch's own generator, which recomputation saves and restores.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch

from shardwise.layout import Mesh
from shardwise.tensor.comm.transport import Communicator


@contextmanager
def drawing(
    mesh: Mesh,
    rank: int,
    split_axes: Collection[int],
    device: torch.device,
    cause: str,
    generator: torch.Generator | None = None,
) -> Iterator[None]:
    """With no split axis, every rank draws what the first would draw on one device."""
    if device.type == "meta":
        yield
        return
    generator = generator or _default_generator(device)
    own = generator.get_state()
    replicas = Communicator(mesh, tuple(a for a in range(mesh.ndim) if a not in split_axes), cause)
    shared = replicas.broadcast(own.to(device)).cpu()
    generator.set_state(shared)
    if split_axes:
        shard = mesh.submesh(rank, *split_axes).ranks.index(rank)
        # Not the stream's later numbers: those seed the ops that follow.
        generator.manual_seed(_next_seed(generator) + shard)
    try:
        yield
    finally:
        if split_axes or not torch.equal(shared, own):
            # Back to this rank's own stream, one step on.
            generator.set_state(own)
            _next_seed(generator)


def _next_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    return module.default_generators[
        module.current_device() if device.index is None else device.index
    ]
