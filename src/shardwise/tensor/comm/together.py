"""Local work that all ranks must finish, or fail, as one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from shardwise.errors import UsageError
from shardwise.layout import Mesh
from shardwise.tensor.comm.groups import current_rank, process_group

T = TypeVar("T")


def together(mesh: Mesh, work: Callable[[], T]) -> list[T]:
    """Every rank's result. If one rank meets bad input or a full disk, all raise its error."""
    if mesh.size == 1:
        return [work()]
    mine: tuple[T | None, Exception | None]
    try:
        mine = work(), None
    except (UsageError, OSError) as error:
        mine = None, error
    outcomes: list[Any] = [None] * mesh.size
    dist.all_gather_object(outcomes, mine, group=process_group(mesh))
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


def on_first_rank(mesh: Mesh, work: Callable[[], T]) -> T:
    """Runs `work` on one rank, and gives its result or its error to all."""
    is_first = current_rank(mesh) == mesh.ranks[0]
    result: Any = together(mesh, lambda: work() if is_first else None)[0]
    return result
