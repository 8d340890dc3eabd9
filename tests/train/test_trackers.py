"""Each tracker through its real client, on a store in the test's own folder."""

import json
import os
import subprocess
import sys
import threading

import pytest

from shardwise.train.job.report import trackers
from tests.train.common import DENSE, column

# In a process of its own, since these clients read their settings as they are imported.
PROGRAM = """
import glob, json, sys
import shardwise as sw

options = json.loads(sys.argv[1])
sw.train(**options, stop_at=1)
# A tracked run that has gone is made anew, with all the steps.
import mlflow
mlflow.MlflowClient().delete_run(*mlflow.search_runs(experiment_names=["trial"]).run_id)
sw.train(**options, stop_at=2)
sw.train(**options)

def of_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    events = EventAccumulator(options["out"] + "/tensorboard").Reload()
    return [{name: [(x.step, x.value) for x in events.Scalars(name)] for name in NAMES}]

def of_mlflow():
    from mlflow import MlflowClient
    client = MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
    assert [(x.info.status, x.data.params["lr"]) for x in runs] == [("FINISHED", "0.002")]
    history = client.get_metric_history
    ids = [run.info.run_id for run in runs]
    return [{n: [(x.step, x.value) for x in history(id_, n)] for n in NAMES} for id_ in ids]

def of_trackio():
    from trackio.sqlite_storage import SQLiteStorage as Store
    runs = [Store.get_logs("trial", run_id=x["id"]) for x in Store.get_run_records("trial")]
    return [{n: [(x["step"], x[n]) for x in logs if n in x] for n in NAMES} for logs in runs]

def of_wandb():
    from wandb.proto.wandb_internal_pb2 import Record
    runs = {}
    for path in sorted(glob.glob("wandb/offline-run-*/run-*.wandb")):
        for record in map(Record.FromString, entries(open(path, "rb").read())):
            if record.HasField("run"):
                assert record.run.project == "trial"
                run = runs.setdefault(record.run.run_id, {name: [] for name in NAMES})
            row = {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item}
            for name in row.keys() & run.keys() if row else ():
                run[name].append((row["_step"], row[name]))
    return list(runs.values())

def entries(log):
    # LevelDB's log format: blocks of 32 KiB, in which each fragment has a header of 7 bytes.
    at, entry = 7, b""
    while at + 7 <= len(log):
        if (left := -at % 32768) and left < 7:
            at += left
        size, kind = int.from_bytes(log[at + 4 : at + 6], "little"), log[at + 6]
        entry, at = entry + log[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield entry
            entry = b""

NAMES = "loss", "eval_loss"
found = {name: globals()["of_" + name]() for name in options["tracker"]}
open("found.json", "w").write(json.dumps(found))
"""


def test_a_resumed_run_goes_on_in_the_same_tracked_run(shop, tmp_path):
    out, names = tmp_path / "run", ["tensorboard", "wandb", "mlflow", "trackio"]
    options = {"tracker": names, "project": "trial", "steps": 4, "eval_data": shop.held_out}
    stores = {
        "HOME": str(tmp_path),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "TRACKIO_DIR": str(tmp_path / "trackio"),
        "HF_HUB_OFFLINE": "1",
    }
    command = [
        sys.executable,
        "-c",
        PROGRAM,
        json.dumps(shop.values(shop.model(DENSE), str(out), **options)),
    ]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | stores, capture_output=True, text=True
    )
    assert done.returncode == 0 and "warning: " not in done.stderr, done.stderr
    validation = [column(out, "initial_eval_loss")[0], column(out, "eval_loss")[-1]]
    found = json.loads((tmp_path / "found.json").read_text())
    for name in names:
        (run,) = found[name]
        assert dict(run["loss"]) == pytest.approx(dict(enumerate(column(out, "loss"), 1))), name
        assert dict(run["eval_loss"]) == pytest.approx(
            dict(zip((0, 4), validation, strict=True))
        ), name
        assert len(run["loss"]) == 4, name


class Client:
    id = "the id"

    def __init__(self, tracked, known_id):
        if tracked.project == "refuses":
            raise ConnectionError("no server")
        self._project = tracked.project

    def log(self, step, numbers):
        if self._project == "hangs":
            self.released.wait()
        if self._project == "flaky" and step < 3:
            raise TimeoutError("no answer")
        self.steps.append(step)

    def close(self, has_failed):
        pass


@pytest.fixture
def client(monkeypatch):
    own = type("OwnClient", (Client,), {"steps": [], "released": threading.Event()})
    monkeypatch.setitem(trackers._CLIENTS, "wandb", own)
    yield own
    own.released.set()


@pytest.mark.parametrize(
    ("project", "warning", "steps"),
    [("refuses", "no server", []), ("flaky", "no answer", [3]), ("hangs", "still busy", [])],
)
def test_a_tracker_that_fails_costs_one_warning(
    shop, client, monkeypatch, capsys, project, warning, steps
):
    if project == "hangs":
        monkeypatch.setattr(trackers, "_SECONDS_TO_CLOSE", 0.0)
    run = shop.run(shop.model(DENSE), steps=3, tracker="wandb", project=project)
    assert run.model.is_dir() and client.steps == steps
    assert capsys.readouterr().err.count(warning) == 1


def test_a_tracker_that_joins_a_resumed_run_gets_its_earlier_steps(shop, client):
    out = shop.train(shop.model(DENSE), steps=3, stop_at=2)
    shop.train(shop.model(DENSE), out, steps=3, tracker="wandb")
    assert client.steps == [1, 2, 3]


def test_the_older_flag_still_writes_tensorboard_events(shop):
    out = shop.train(shop.model(DENSE), steps=1, tensorboard=True)
    assert list((out / "tensorboard").glob("events.out.tfevents.*"))


def test_a_tracker_gets_the_steps_that_ran_without_it(shop, client):
    out = shop.train(shop.model(DENSE), steps=4, stop_at=1, tracker="wandb")
    shop.train(shop.model(DENSE), out, steps=4, stop_at=2)
    shop.train(shop.model(DENSE), out, steps=4, stop_at=3, tracker="wandb", project="refuses")
    shop.train(shop.model(DENSE), out, steps=4, tracker="wandb")
    assert client.steps == [1, 2, 3, 4]
