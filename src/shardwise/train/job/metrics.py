"""`metrics.jsonl`: one object a step."""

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

    def __init__(self, path: Path, restored_step: int) -> None:
        self._path = path
        kept = 0
        for record, end in _scan(path):
            if record["step"] > restored_step:
                break
            kept = end
        with writing("the metrics", path), path.open("ab") as file:
            file.truncate(kept)

    def append(self, record: Record) -> None:
        with writing("the metrics", self._path), self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def sync(self) -> None:
        """Called before a checkpoint appears, so that no step that it covers can lose its line."""
        with writing("the metrics", self._path), self._path.open("ab") as file:
            os.fsync(file)


def read_metrics(path: Path) -> list[Record]:
    return [record for record, _ in _scan(path)]


def as_points(record: Record) -> Iterator[tuple[int, dict[str, float]]]:
    """A record's numbers by step. What was measured before step 1 is a point at step 0."""
    numbers = {k: v for k, v in record.items() if k != "step" and isinstance(v, int | float)}
    before = [name for name in numbers if name.startswith("initial_")]
    if before:
        yield 0, {name.removeprefix("initial_"): numbers.pop(name) for name in before}
    yield record["step"], numbers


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
