"""`metrics.jsonl`, and the same numbers for TensorBoard."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from shardwise.train.faults import writing
from shardwise.train.trainer import Record

_START = b'{"step": 0, "loss": '
_KEYS = {"step", "loss", "aux_loss", "grad_norm", "tokens_per_s"}


class MetricsLog:
    """Appends a line a step, after cutting off what came after the restored step."""

    def __init__(self, path: Path, restored_step: int, events: Path | None) -> None:
        self._path = path
        kept = 0
        for record, end in _scan(path):
            if record["step"] > restored_step:
                break
            kept = end
        with writing("the metrics", path), path.open("ab") as file:
            file.truncate(kept)
        self._events = None
        if events is not None:
            from torch.utils.tensorboard import SummaryWriter

            self._events = SummaryWriter(str(events), purge_step=restored_step + 1)

    def append(self, record: Record) -> None:
        with writing("the metrics", self._path), self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")
        if self._events:
            for name, value in record.items():
                if name != "step" and isinstance(value, int | float):
                    self._events.add_scalar(name, value, record["step"])

    def sync(self) -> None:
        """Called before a checkpoint appears, so that no step that it covers can lose its line."""
        with writing("the metrics", self._path), self._path.open("ab") as file:
            os.fsync(file)
        if self._events:
            self._events.flush()

    def close(self) -> None:
        if self._events:
            self._events.close()


def read_metrics(path: Path) -> list[Record]:
    return [record for record, _ in _scan(path)]


def are_own_metrics(path: Path) -> bool:
    """Whether each line is a step's record, or what a kill or a crash left of one."""
    with path.open("rb") as file:
        return all(map(_is_own, (line.strip(b"\0\r\n") for line in file)))


def _is_own(line: bytes) -> bool:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        head = re.sub(rb"\d+", b"0", line[:64], count=1)
        return head.startswith(_START) or _START.startswith(head)
    return isinstance(record, dict) and record.keys() >= _KEYS


def _scan(path: Path) -> Iterator[tuple[Record, int]]:
    """Each whole record, with the offset of its end. A kill can leave half a line."""
    if not path.exists():
        return
    end = 0
    with path.open("rb") as file:
        for line in file:
            end += len(line)
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(record, dict) and "step" in record:
                yield record, end
