"""Experiment trackers, through their own clients. One that fails or hangs never stops a run."""

import contextlib
import json
import queue
import re
import secrets
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from shardwise.console import warn
from shardwise.model.configs import brief
from shardwise.options import flags_of
from shardwise.train.job.metrics import as_points, read_metrics
from shardwise.train.job.run import Run
from shardwise.train.trainer import Record

_SECONDS_TO_CLOSE = 60.0


@dataclass(frozen=True)
class _Tracked:
    project: str
    name: str
    is_named: bool
    """Whether its user chose the name."""
    config: dict[str, Any]
    events: Path
    restored_step: int


class _Client(Protocol):
    id: str
    """By which a resumed run finds the same tracked run."""

    def __init__(self, tracked: _Tracked, known_id: str | None) -> None: ...
    def log(self, step: int, numbers: dict[str, float]) -> None: ...
    def close(self, has_failed: bool) -> None: ...


class _TensorBoard:
    def __init__(self, tracked: _Tracked, known_id: str | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        first = tracked.restored_step + 1 if known_id else 0
        self.id, self._writer = "events", SummaryWriter(str(tracked.events), purge_step=first)

    def log(self, step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self, has_failed: bool) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, tracked: _Tracked, known_id: str | None) -> None:
        import wandb

        self._run = wandb.init(
            project=tracked.project,
            name=tracked.name,
            id=known_id,
            resume="allow",
            config=tracked.config,
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
        self.id = self._run.id

    def log(self, step: int, numbers: dict[str, float]) -> None:
        self._run.log(numbers, step=step, commit=True)

    def close(self, has_failed: bool) -> None:
        self._run.finish(int(has_failed))


class _MLflow:
    def __init__(self, tracked: _Tracked, known_id: str | None) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        if known_id and self._has_run(known_id):
            self.id = known_id
            client.update_run(known_id, status="RUNNING")
            return
        found = client.get_experiment_by_name(tracked.project)
        experiment = found.experiment_id if found else client.create_experiment(tracked.project)
        self.id = client.create_run(experiment, run_name=tracked.name).info.run_id
        client.log_batch(self.id, params=[Param(k, str(v)) for k, v in tracked.config.items()])

    def _has_run(self, run_id: str) -> bool:
        from mlflow import MlflowException

        try:
            return self._client.get_run(run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def log(self, step: int, numbers: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        # Its names are paths of plain characters.
        named = {re.sub(r"[^\w/ -]+", "_", name): x for name, x in numbers.items()}
        named = {re.sub("/+", "/", name).strip("/"): x for name, x in named.items()}
        self._client.log_batch(self.id, [Metric(k, v, now, step) for k, v in named.items()])

    def close(self, has_failed: bool) -> None:
        self._client.set_terminated(self.id, "FAILED" if has_failed else "FINISHED")


class _Trackio:
    def __init__(self, tracked: _Tracked, known_id: str | None) -> None:
        import trackio

        # It resumes by name, and the folders of two runs may be called alike.
        self.id = known_id or tracked.name + f"-{secrets.token_hex(2)}" * (not tracked.is_named)
        resume = "allow" if known_id else "never"
        self._run = trackio.init(
            tracked.project, self.id, config=tracked.config, resume=resume, embed=False
        )

    def log(self, step: int, numbers: dict[str, float]) -> None:
        self._run.log(numbers, step=step)

    def close(self, has_failed: bool) -> None:
        self._run.finish()


_CLIENTS: dict[str, type[_Client]] = {
    "tensorboard": _TensorBoard,
    "wandb": _Wandb,
    "mlflow": _MLflow,
    "trackio": _Trackio,
}


class Trackers:
    """Each has a thread of its own, so that a slow server costs the run no time."""

    def __init__(self, run: Run, restored_step: int) -> None:
        options, self._file, self._lock = run.options, run.folder.tracked, threading.Lock()
        config = {each.name: getattr(options, each.name) for each in flags_of(options)}
        config |= {"seq_len": run.settings()["seq_len"], "layout": str(run.spec.dims)}
        self._tracked = _Tracked(
            options.project or "shardwise",
            options.run_name or run.folder.root.name,
            options.run_name is not None,
            json.loads(json.dumps(config, default=str)),
            run.folder.events,
            restored_step,
        )
        # By tracker, its run's id, and the step after which it lacks steps if it does.
        self._known: dict[str, tuple[str, int | None]] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            if not restored_step:
                self._file.unlink()
            for name, (id_, has) in dict(json.loads(self._file.read_bytes())).items():
                self._known[name] = id_, restored_step if has is None else min(has, restored_step)
            self._remember()
        earlier = read_metrics(run.folder.metrics) if options.trackers else []
        self._queues = {name: queue.SimpleQueue[Record | bool]() for name in options.trackers}
        self._threads = {
            name: threading.Thread(target=self._serve, args=(name, earlier), daemon=True)
            for name in self._queues
        }
        for thread in self._threads.values():
            thread.start()

    def log(self, record: Record) -> None:
        for records in self._queues.values():
            records.put(record)

    def close(self, has_failed: bool) -> None:
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for records in self._queues.values():
            records.put(has_failed)
        for name, thread in self._threads.items():
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                warn(f"{name} is still busy, so it may lack steps that metrics.jsonl has.")

    def _remember(self, **changed: tuple[str, int | None]) -> None:
        with self._lock:
            self._known |= changed
            self._file.write_text(json.dumps(self._known) + "\n")

    def _serve(self, name: str, earlier: list[Record]) -> None:
        client, records, has_warned = None, self._queues[name], False

        @contextlib.contextmanager
        def guarded() -> Iterator[None]:
            nonlocal has_warned
            try:
                yield
            except Exception as error:  # It is the client's own, of any class.
                if not has_warned:
                    warn(f"{name} failed, and the run goes on: {brief(error)}")
                has_warned = True

        known_id, has = self._known.get(name, (None, 0))
        with guarded():
            client = _CLIENTS[name](self._tracked, known_id)
            has = has if client.id == known_id else 0
            self._remember(**{name: (client.id, None)})
        missed = iter([record for record in earlier if record["step"] > (has or 0)])
        while not isinstance(record := next(missed, None) or records.get(), bool):
            for point in as_points(record) if client else ():
                with guarded():
                    assert client
                    client.log(*point)
        if client:
            with guarded():
                client.close(record)
