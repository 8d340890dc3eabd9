"""The reference model's log-probabilities: computed once, and kept in the run's folder.

Its weights take the place of the model's own for that pass, so no second model is ever held. The
files are a cache. What is missing or damaged is computed again.
"""

import contextlib
import hashlib
import io
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from shardwise.checkpoint.engine.files import Extent, crc32
from shardwise.checkpoint.engine.output import Progress
from shardwise.data import Dataset
from shardwise.errors import UsageError
from shardwise.tensor.comm.together import on_first_rank
from shardwise.train.faults import writing
from shardwise.train.job.run import Run, starting_tensors
from shardwise.train.stages.samples import LogProbs
from shardwise.train.start.initial import fill_parameters, load_buffers
from shardwise.train.trainer import Trainer


class KeptRows(Mapping[int, LogProbs]):
    """A file of values that only grows, and an index of the rows in it, which is replaced whole."""

    def __init__(self, path: Path, rows: int, *, verify: bool) -> None:
        self._values, self._index = path.with_suffix(".f32"), path.with_suffix(".npz")
        self._spans, self._size, self._crc = np.full((rows, 2), -1), 0, 0
        with contextlib.suppress(OSError, ValueError, KeyError, EOFError, BadZipFile, UsageError):
            with np.load(self._index) as index:
                spans, (size, crc) = index["spans"], index["summary"].tolist()
            if not verify or crc32(Extent.of(self._values).within(0, size).stream()) == crc:
                self._spans, self._size, self._crc = spans, size, crc

    def __contains__(self, row: object) -> bool:
        return isinstance(row, int) and bool(self._spans[row, 0] >= 0)

    def __getitem__(self, row: int) -> LogProbs:
        offset, count = self._spans[row].tolist()
        if offset < 0:
            raise KeyError(row)
        return np.fromfile(self._values, "<f4", count, offset=offset)

    def __iter__(self) -> Iterator[int]:
        return iter(np.flatnonzero(self._spans[:, 0] >= 0).tolist())

    def __len__(self) -> int:
        return int((self._spans[:, 0] >= 0).sum())

    def add(self, rows: Mapping[int, LogProbs]) -> None:
        self._values.parent.mkdir(exist_ok=True)
        with self._values.open("ab") as file:
            file.truncate(self._size)
            for row, values in rows.items():
                if row not in self:
                    self._spans[row], data = (
                        (self._size, len(values)),
                        values.astype("<f4").tobytes(),
                    )
                    self._size, self._crc = (
                        self._size + file.write(data),
                        zlib.crc32(data, self._crc),
                    )

    def commit(self) -> None:
        np.savez(index := io.BytesIO(), spans=self._spans, summary=[self._size, self._crc])
        (draft := self._index.with_suffix(".partial")).write_bytes(index.getvalue())
        draft.replace(self._index)


def load_reference(run: Run, trainer: Trainer, progress: Progress | None) -> None:
    assert run.reference
    is_own = run.reference is run.source
    tensors = run.initial if is_own else starting_tensors(run.spec, run.reference)[0]
    load_buffers(trainer.stages, tensors)
    fill_parameters(trainer.local_shards, tensors, progress)


def keep_reference(
    run: Run,
    trainer: Trainer,
    done: int,
    load: Callable[[], None],
    goes_on: Callable[[int, int], bool],
) -> None:
    """For the steps after `done`, and for validation. What is done stays if it is cut short.

    `goes_on` gets the batches done and those in all. `load` loads the reference's weights.
    """
    mesh, datasets = trainer.mesh, [run.dataset, *run.validation.values()]
    kept = dict[Dataset, KeptRows]()

    def plan() -> list[tuple[int, list[int]]]:
        kept.update({x: KeptRows(_path(run, x), len(x), verify=True) for x in datasets})
        return [
            (number, rows)
            for number, dataset in enumerate(datasets)
            for rows in _missing(run, dataset, kept[dataset], done)
        ]

    batches = on_first_rank(mesh, plan)
    with writing("the reference's log-probabilities", run.folder.reference):
        if batches:
            load()
        for count, (number, rows) in enumerate(batches, 1):
            values = trainer.logprobs(datasets[number], rows)
            on_first_rank(mesh, lambda: kept[datasets[number]].add(values))  # noqa: B023
            if not goes_on(count, len(batches)):
                break
        on_first_rank(mesh, lambda: _commit(kept.values() if batches else ()))
    trainer.references = {x: KeptRows(_path(run, x), len(x), verify=False) for x in datasets}


def _commit(kept: Iterable[KeptRows]) -> None:
    for each in filter(len, kept):
        each.commit()


def _missing(run: Run, dataset: Dataset, kept: KeptRows, done: int) -> Iterator[list[int]]:
    """In the batches that the run will take, so that at first the two models agree bit for bit."""
    options, known = run.options, set(kept)
    steps = range(done + 1, run.steps + 1)
    batches = (
        (dataset.rows_for_step(seed=options.seed, step=n, batch=options.batch) for n in steps)
        if dataset is run.dataset
        else dataset.in_batches(options.batch)
    )
    for rows in batches:
        if len(known) == len(dataset):
            return
        if not known.issuperset(rows):
            known.update(rows)
            yield rows


def _path(run: Run, dataset: Dataset) -> Path:
    assert run.reference
    options = run.options
    key = [run.reference.fingerprint, dataset.fingerprint, dataset is run.dataset, options.dtype]
    key += [options.add_tokens, options.lora_alpha, None if run.reference.weights else options.seed]
    key += [options.quantize] if options.quantize else []
    return run.folder.reference / hashlib.sha256(ascii(key).encode()).hexdigest()[:16]
