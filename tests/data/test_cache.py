import errno
import itertools
import multiprocessing
import os
import pickle
import signal

import pytest

from shardwise import UsageError
from shardwise.data import DataOptions, byte_tokenizer, prepare
from shardwise.data.store import dataset, preparation
from tests.data.helpers import chat, documents, texts
from tests.tokenizer import merging_tokenizer

ROWS = [chat("q", "a"), {"text": "abc"}]
# The children use only the tokenizer and numpy, so forking is safe, and it spares their imports.
FORK = multiprocessing.get_context("fork")


def test_data_is_tokenized_once_and_pickles_as_its_path(load, capsys):
    first, second = load(ROWS * 500), load(ROWS * 500)
    assert capsys.readouterr().err.count("Tokenized 1,000 samples") == 1
    assert first.report == second.report
    assert len(pickle.dumps(first)) < 500
    assert documents(pickle.loads(pickle.dumps(first))) == documents(first)


def test_whatever_changes_the_rows_changes_the_fingerprint(load, tokenizer):
    datasets = [
        load(ROWS),
        load(ROWS[::-1]),
        load([chat("q", "b"), ROWS[1]]),
        load(ROWS, seq_len=100),
        load(ROWS, pack=False),
        load(ROWS, chat_template="!" + tokenizer.chat_template),
        load(ROWS, tokenizer=merging_tokenizer(tokenizer.chat_template)),
        load([chat("q", "a", "q", "a")]),
        load([chat("q", {"content": "a", "weight": 0}, "q", "a")]),
    ]
    assert len({dataset.fingerprint for dataset in datasets}) == len(datasets)
    assert load(ROWS, "moved.jsonl", skip_bad_rows=True).fingerprint == datasets[0].fingerprint


def test_truncation_saved_in_a_tokenizer_is_ignored(load):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(2)
    assert texts(load([{"text": "abcdef"}], tokenizer=tokenizer)) == ["abcdef"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *itertools.product(
            ["ids", "trained", "row_documents", "manifest.json"],
            [lambda x: x[:5], lambda x: bytes(len(x))],
        ),
        ("manifest.json", lambda x: x.replace(b'"rows": 1', b'"rows": 2')),
    ],
)
def test_a_damaged_entry_is_rebuilt(load, name, damage):
    first = load(ROWS)
    expected, whole = first.batch([0]).labels.tolist(), (first.path / name).read_bytes()
    assert damage(whole) != whole
    (first.path / name).write_bytes(damage(whole))
    again = load(ROWS)
    assert (len(again), again.batch([0]).labels.tolist()) == (1, expected)


def test_a_change_to_any_of_the_code_that_reads_data_is_a_new_entry(load, monkeypatch):
    first, hash_file = load(ROWS).path, preparation.hash_file
    for name in ("shapes.py", "masks.py", "packing.py"):
        changed = lambda path, name=name: hash_file(path) + "x" * (path.name == name)  # noqa: E731
        monkeypatch.setattr(preparation, "hash_file", changed)
        assert load(ROWS).path != first


def test_processes_that_ask_at_once_share_one_build(tmp_path, tokenizer, capfd, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "abc"}\n' * 5000)
    barrier = FORK.Barrier(3)

    def ask():
        barrier.wait(60)
        assert prepare(path, tokenizer, DataOptions()).report.tokens == 20_000

    children = [FORK.Process(target=ask) for _ in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0, 0]
    assert capfd.readouterr().err.count("Tokenized") == 1


def test_a_killed_build_neither_blocks_nor_is_used(load, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")

    def die_while_writing():
        dataset._Writer.finish = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        load(ROWS)

    child = FORK.Process(target=die_while_writing)
    child.start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    assert list(tmp_path.rglob("*.partial"))
    assert texts(load(ROWS)) == ["qa", "abc"]
    assert not list(tmp_path.rglob("*.partial"))


def test_a_full_disk_is_explained_and_leaves_nothing(load, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(dataset._Writer, "add", fail)
    with pytest.raises(UsageError, match=r"No space left.*SHARDWISE_CACHE"):
        load(ROWS)
    assert not list(tmp_path.rglob("ids"))


def test_data_that_changes_meanwhile_is_not_cached(load, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "_quantiles", lambda _: os.utime(tmp_path / "data.jsonl", (1, 1)))
    with pytest.raises(UsageError, match="changed while"):
        load(ROWS)
