"""Data that is no plain file: in memory, saved by `datasets`, and on a hub."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import datasets
import numpy as np
import pytest
import torch

from shardwise import UsageError
from shardwise.data import DataOptions, prepare
from shardwise.data.read.sources import Named
from tests.data.helpers import chat, documents, texts

ROWS = [chat("a", "b", id=1), chat("c", "de", system="s", id=2)]
SPLITS = {"train": ["one", "two", "three"], "test": ["four"], "extra": ["five"]}


@pytest.fixture
def read(tokenizer):
    def read(data, is_held_out=False, **options):
        given = data if isinstance(data, str) else Named(data, "data")
        return prepare(given, tokenizer, DataOptions(**options), is_held_out=is_held_out)

    return read


def of_splits():
    parts = {name: datasets.Dataset.from_dict({"text": its}) for name, its in SPLITS.items()}
    return datasets.DatasetDict(parts)


@pytest.mark.parametrize("make", [list, datasets.Dataset.from_list])
def test_rows_in_memory_are_the_rows_of_their_file(load, read, make):
    assert read(make(ROWS)).fingerprint == load(ROWS).fingerprint


def test_arrays_tensors_and_formats_are_read_as_lists(read):
    table = datasets.Dataset.from_dict({"input_ids": [[5, 6]]})
    for rows in ([{"input_ids": np.array([5, 6])}], [{"input_ids": torch.tensor([5, 6])}]):
        assert documents(read(rows)) == [([5, 6], [-100, 6])]
    assert documents(read(table.with_format("torch"))) == [([5, 6], [-100, 6])]


def test_a_format_that_shows_all_columns_keeps_the_labels(read):
    table = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7]], "labels": [[-100, -100, 7]]})
    shown = table.with_format("torch", columns=["input_ids"], output_all_columns=True)
    assert documents(read(shown)) == [([5, 6, 7], [-100, -100, 7])]


def test_a_view_of_a_data_set_is_not_taken_for_it(read):
    table = of_splits()["train"]
    upper = table.with_transform(lambda batch: {"text": [x.upper() for x in batch["text"]]})
    assert texts(read(table)) == ["one", "two", "three"]
    assert texts(read(table.select([2, 0]))) == ["three", "one"]
    assert texts(read(table.select(range(1, 3)))) == ["two", "three"]
    assert texts(read(upper)) == ["ONE", "TWO", "THREE"]


def test_a_bad_row_is_named_by_its_index(read):
    with pytest.raises(UsageError, match=r"data, index 1: .*'text' to be text"):
        read([{"text": "a"}, {"text": object()}])


def test_a_saved_data_set_is_read_by_its_splits(read, tmp_path):
    of_splits().save_to_disk(folder := tmp_path / "saved")
    assert texts(read(str(folder))) == SPLITS["train"]
    assert texts(read(str(folder), is_held_out=True)) == SPLITS["test"]
    assert texts(read(f"{folder}:extra")) == texts(read(f"{folder}/extra")) == SPLITS["extra"]
    with pytest.raises(UsageError, match=r"no split named dev. It has train, test, extra"):
        read(f"{folder}:dev")
    with pytest.raises(UsageError, match="or a slice"):
        read(f"{folder}:train[:1]")
    with pytest.raises(UsageError, match="saved without splits"):
        read(f"{folder}/extra:train")
    (folder / "train/state.json").write_text("{}")
    with pytest.raises(UsageError, match="Cannot read the data set"):
        read(str(folder))


class Hub(http.server.BaseHTTPRequestHandler):
    """As much of the hub's protocol as `load_dataset` needs, for the one data set lab/words."""

    COMMIT = "a" * 40

    def do_GET(self):
        files = {
            f"{name}.jsonl": "".join(json.dumps({"text": x}) + "\n" for x in SPLITS[name]).encode()
            for name in ("train", "test")
        }
        path, body = self.path.partition("?")[0], None
        listing = [{"type": "file", "path": k, "size": len(v), "oid": k} for k, v in files.items()]
        if path.startswith("/datasets/lab/words/resolve/"):
            body = files.get(path.rpartition("/")[2])
        elif path.startswith("/api/datasets/lab/words/tree/"):
            body = json.dumps(listing).encode() if path.count("/") == 6 else None
        elif path.startswith("/api/datasets/lab/words/paths-info"):
            asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
            body = json.dumps([each for each in listing if each["path"] in asked]).encode()
        elif path.startswith("/api/datasets/lab/words"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps(
                {"id": "lab/words", "sha": self.COMMIT, "siblings": siblings}
            ).encode()
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound" if "words" in path else "RepoNotFound")
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body or b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


ON_THE_HUB = """
import json
from shardwise.data import DataOptions, byte_tokenizer, prepare
from tests.data.helpers import texts

def read(name, is_held_out=False):
    try:
        return texts(prepare(name, byte_tokenizer(), DataOptions(), is_held_out=is_held_out))
    except ValueError as error:
        return str(error)

names = "lab/words", "lab/words:train[1:]", "lab/words:default:test", "lab/absent"
print(json.dumps([read("lab/words", True), *map(read, names)]))
"""


def test_a_hub_data_set_is_loaded_by_the_real_client(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        others = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        environment = others | hub | {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "NO_PROXY": "127.0.0.1"}
        done = subprocess.run(
            [sys.executable, "-c", ON_THE_HUB], env=environment, capture_output=True
        )
        server.shutdown()
    assert done.returncode == 0, done.stderr.decode()
    *found, refusal = json.loads(done.stdout)
    assert found == [SPLITS["test"], SPLITS["train"], SPLITS["train"][1:], SPLITS["test"]]
    assert "lab/absent does not exist here, and could not be loaded" in refusal
