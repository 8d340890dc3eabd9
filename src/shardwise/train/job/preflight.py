"""Trying, before the first step, whatever could stop a run from saving."""

import errno
import math
import os
import secrets
import shutil
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

from rich.filesize import decimal

from shardwise.checkpoint import atomic_folder
from shardwise.errors import UsageError
from shardwise.layout import Mesh
from shardwise.tensor.comm.together import on_first_rank, together
from shardwise.train.faults import RunFailed, writing
from shardwise.train.job.export.results import needs_own_base
from shardwise.train.job.run import Run
from shardwise.train.options import DTYPES

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def try_saving(run: Run, mesh: Mesh, rank: int, file_size: int) -> None:
    """All ranks call this, each with the size of its file in a checkpoint."""
    folder, options = run.folder, run.options
    saved = on_first_rank(mesh, folder.saved_steps)
    done, last = max(saved, default=0), min(run.steps, options.stop_at or run.steps)
    first = min(last, (done // options.save_every + 1) * options.save_every)
    with writing(f"the checkpoint of step {first}", folder.checkpoints):
        try:
            if done < last:
                _write_and_read(folder.trial, mesh, rank, file_size)
            on_first_rank(mesh, lambda: _try_export(run))
        except OSError as error:
            if error.errno in _NO_ROOM:
                raise
            raise UsageError(
                f"The run could not save in {folder.root}, so it did not start: "
                f"{error.strerror} ({error.filename}). Mend that, or choose another --out."
            ) from None
    size = sum(together(mesh, lambda: file_size))
    saves = math.ceil(last / options.save_every) - done // options.save_every if done < last else 0
    saves += (last - done) // options.eval_every * options.keep_best
    # An old checkpoint goes only once the new one is whole.
    during, after = (
        min(saves, options.keep + options.keep_best + more - len(saved)) * size for more in (1, 0)
    )
    export = on_first_rank(mesh, lambda: _export_size(run)) if last == run.steps else 0
    needed = max(during, after + export)
    if needed > (free := on_first_rank(mesh, lambda: _free_bytes(folder.checkpoints))):
        raise RunFailed(
            f"The run needs {decimal(needed)} for its checkpoints and its export, but the disk of "
            f"{folder.root} has space for {decimal(int(free))}. Make room, lower --keep, or choose "
            "another --out."
        )


def _free_bytes(folder: Path) -> float:
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else math.inf  # Some network file systems report no size.


def _write_and_read(target: Path, mesh: Mesh, rank: int, file_size: int) -> None:
    """As a save does. A secret shows that all ranks see one folder, not one of the same name."""
    secret = on_first_rank(mesh, secrets.token_bytes)

    def write() -> None:
        # Each rank looks in its own folder, from which it would resume.
        if not (draft.is_dir() and draft.is_relative_to(target.parent.resolve())):
            raise _not_shared(target.parent, f"Rank {rank} on {socket.gethostname()}")
        with (draft / str(rank)).open("wb") as file:
            file.truncate(file_size)  # This takes no room, but meets a limit on a file's size.
            file.truncate(0)
            file.write(secret)
            file.flush()
            os.fsync(file)

    def read() -> None:
        path = target / str((rank + 1) % mesh.size)
        if not path.is_file() or path.read_bytes() != secret:
            raise _not_shared(target.parent, f"Rank {rank} on {socket.gethostname()}")

    with ExitStack() as cleanup, ExitStack() as staging:
        if rank == 0:
            cleanup.callback(shutil.rmtree, target, ignore_errors=True)
        draft = on_first_rank(mesh, lambda: staging.enter_context(atomic_folder(target)))
        together(mesh, write)
        on_first_rank(mesh, staging.close)
        together(mesh, read)


def _not_shared(folder: Path, who: str) -> UsageError:
    return UsageError(
        f"{who} does not see what the others write in {folder}, so the run could not save. Put "
        "--out on a file system that all machines share."
    )


def _try_export(run: Run) -> None:
    folder = run.folder
    parts = [
        *[folder.model] * run.options.merges,
        *[folder.adapter] * bool(run.spec.lora),
        *[folder.base] * needs_own_base(run),
    ]
    for place in (folder.root, *filter(os.path.lexists, parts)):
        Path(tempfile.mkdtemp(prefix=".trial-", dir=place)).rmdir()


def _export_size(run: Run) -> int:
    """Of the text model alone, and none if it lands on another disk."""
    assert run.options.export_dtype
    folder, elements = run.folder, sum(shape.numel() for shape in run.spec.shapes.values())
    place = folder.model if folder.model.exists() else folder.root
    is_beside = place.stat().st_dev == folder.checkpoints.stat().st_dev
    merged = DTYPES[run.options.export_dtype].itemsize * run.options.merges
    return is_beside * elements * (merged + 2 * needs_own_base(run))
