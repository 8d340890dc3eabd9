"""The process groups behind a mesh, each made by its own members when they first need it."""

import os
import weakref

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwise import compat
from shardwise.errors import UsageError
from shardwise.layout import Mesh

# Keyed by the default group, so that nothing is reused after `destroy_process_group`. The values
# are weak too: torch owns the groups, and their threads must end when it lets them go.
_groups: weakref.WeakKeyDictionary[
    dist.ProcessGroup, weakref.WeakValueDictionary[tuple[object, ...], dist.ProcessGroup]
] = weakref.WeakKeyDictionary()
_device_meshes: weakref.WeakValueDictionary[tuple[object, ...], DeviceMesh] = (
    weakref.WeakValueDictionary()
)


def current_rank(mesh: Mesh, *, meta: bool = False) -> int:
    """This process's global rank, joining torchrun's group if there is none yet.

    A mesh of one rank needs no group. Nor do `meta` tensors, which then play the first rank.
    """
    if not dist.is_initialized():
        if (meta or mesh.size == 1) and not _under_torchrun():
            return mesh.ranks[0]
        _start(mesh)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if max(mesh.ranks) >= world_size:
        raise UsageError(
            f"{mesh} needs {max(mesh.ranks) + 1} processes, but there are {world_size}. "
            "Start more, or use a smaller mesh."
        )
    if rank not in mesh.ranks:
        raise UsageError(
            f"Rank {rank} is not in {mesh}. Make the mesh cover all {world_size} processes, "
            "or give each process a mesh whose `ranks` include it."
        )
    return rank


def process_group(mesh: Mesh, *axes: str | int, device_type: str = "cpu") -> dist.ProcessGroup:
    """This rank's group along `axes` (by default all), ranked in the mesh's row-major order.

    Only the members take part in making it, so other ranks may be anywhere in their program.
    It has only the back end for `device_type`: gloo connects every pair of a group's ranks.
    """
    members = _members(mesh, *(axes or mesh.names))
    world = dist.group.WORLD
    is_world = world and members == tuple(range(world.size()))
    return world if world and is_world else _group_of(members, device_type)


def device_mesh(mesh: Mesh, device_type: str) -> DeviceMesh:
    """The same mesh for FSDP2 and DTensor."""
    # Never the default group. DTensor caches meshes by their ranks and finds their groups by name,
    # so a name must mean the same ranks even after the process has joined another world.
    # Nor one of ours: a group's collectives run in turn, so ours would wait for FSDP2's prefetch.
    groups = [_group_of(_members(mesh, name), device_type, "shardwise-mesh") for name in mesh.names]
    # A cached mesh keeps its groups alive, so their ids cannot be reused while it is here.
    key = (mesh, device_type, *map(id, groups))
    made = _device_meshes.get(key)
    if made is None:
        ranks = torch.tensor(mesh.ranks, device="cpu").view(mesh.shape)
        made = DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=mesh.names)
        _device_meshes[key] = made
    return made


def _members(mesh: Mesh, *axes: str | int) -> tuple[int, ...]:
    if not dist.is_initialized():
        _start(mesh)
    return mesh.submesh(current_rank(mesh), *axes).ranks


def _group_of(
    members: tuple[int, ...], device_type: str, owner: str = "shardwise"
) -> dist.ProcessGroup:
    world = dist.group.WORLD
    assert world is not None
    known = _groups.setdefault(world, weakref.WeakValueDictionary())
    backends = dict(each.split(":") for each in dist.get_backend_config().split(","))
    backend = backends.get(device_type) or dist.get_backend()
    group = known.get(key := (members, f"{owner}-{backend}"))
    if group is None:
        group = known[key] = compat.new_group_among(*key, backend)
    return group


def _under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def _start(mesh: Mesh) -> None:
    on_gpus = torch.cuda.is_available() and mesh.device != "cpu"
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    if _under_torchrun():
        if on_gpus:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        dist.init_process_group(backend)
    elif mesh.ranks == (0,):
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    else:
        raise UsageError(
            f"{mesh} needs {max(mesh.ranks) + 1} processes, but this one runs alone. Start the "
            f"program with `torchrun --nproc-per-node {max(mesh.ranks) + 1}`, or call "
            "torch.distributed.init_process_group first."
        )
