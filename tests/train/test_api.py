"""`sw.train` from where people call it: a script, a notebook and torchrun."""

import json
import os
import re
import signal
import subprocess
import sys
import threading

import datasets
import nbformat
import pytest
import torch
from nbclient import NotebookClient

import shardwise as sw
from shardwise.train.job.processes.launch import launch
from tests.train.common import DEFAULTS, DENSE, assert_same_trajectory, column, metrics

OBJECTIVE = """
import json, torch, shardwise as sw

POWER = 1.5

def mean(x):
    return x.sum() / len(x)

def objective(logprobs, sample):
    return mean((-logprobs) ** POWER)
"""


@pytest.fixture(scope="module")
def expected(shop):
    exec(OBJECTIVE, names := {})
    return shop.train(shop.model(DENSE), objective=names["objective"], stop_at=3, eps=1e-4)


def call(shop, out):
    return f"""
seen = []
def watch(metrics):
    seen.append(metrics["step"])
    return metrics["step"] == 3

options = {shop.values(shop.model(DENSE), str(out), eps=1e-4)!r}
run = sw.train(**options, tp=2, objective=objective, callbacks=[watch])
assert (run.step, run.stopped, len(run.metrics)) == (3, "callback", 3) and run.model.is_dir()
"""


def test_a_notebook_trains_on_two_processes_with_an_objective_from_a_cell(shop, expected, tmp_path):
    cells = OBJECTIVE, "torch.set_grad_enabled(False)", call(shop, tmp_path / "run"), "seen"
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    environment = os.environ | {"IPYTHONDIR": str(tmp_path), "JUPYTER_RUNTIME_DIR": str(tmp_path)}
    NotebookClient(notebook, kernel_name="python3").execute(cwd=tmp_path, env=environment)
    assert notebook.cells[-1].outputs[0].data["text/plain"] == "[1, 2, 3]"
    shown = "".join(output.text for output in notebook.cells[2].outputs)
    assert re.search(
        r"step 1/10  loss \S+  lr \S+  grad norm \S+  \S+ tokens/s  \S+ GiB  \S+ left", shown
    )
    assert_same_trajectory(tmp_path / "run", expected)


TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["alone", "torchrun"])
def test_a_script_with_no_main_guard_runs_once_and_goes_on(shop, expected, tmp_path, launcher):
    script = tmp_path / "script.py"
    after = "print('result', seen, sw.evaluate(model=run.model, data=options['data'], tp=2))"
    script.write_text(OBJECTIVE + call(shop, tmp_path / "run") + after)
    done = subprocess.run([sys.executable, *launcher, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("result") == done.stdout.count("{'eval_loss'") == 1 + bool(launcher)
    assert done.stdout.count("[1, 2, 3]") == 1
    assert_same_trajectory(tmp_path / "run", expected)


def test_workers_take_the_callers_matmul_precision():
    torch.set_float32_matmul_precision("high")
    try:
        found = launch(torch.get_float32_matmul_precision, 2, device_type="cpu", timeout=60)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert found == "high"


def test_data_may_be_in_memory_and_a_run_may_go_on_from_its_file(shop):
    with open(shop.data) as file:  # noqa: PTH123
        rows = list(map(json.loads, file))
    table = datasets.Dataset.from_list(
        [{"text": None, "messages": None} | row for row in rows[20:]]
    )
    out = shop.train(shop.model(DENSE), data=rows, stop_at=2)
    shop.train(shop.model(DENSE), out, data=[rows[:20], table], stop_at=4)
    run = shop.run(shop.model(DENSE), out)
    assert_same_trajectory(out, shop.baseline(shop.model(DENSE)), rel=0)
    assert run == sw.TrainResult(metrics(out), out / "model", None, 10, None, None)


def test_only_a_truth_stops_a_run_and_it_resumes(shop):
    callbacks = [lambda x: x.clear() or 17, lambda x: torch.tensor(x["step"]) >= 2]
    out = shop.train(shop.model(DENSE), callbacks=callbacks)
    assert column(out, "step") == [1, 2] and (out / "model").is_dir()
    shop.train(shop.model(DENSE), out)
    assert_same_trajectory(out, shop.baseline(shop.model(DENSE)), rel=0)


def interrupt(_metrics):
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize(
    ("callback", "error"),
    [(lambda x: x["absent"], KeyError), (interrupt, KeyboardInterrupt), (sys.exit, SystemExit)],
)
def test_an_error_in_a_callback_and_an_interrupt_are_raised_once_the_step_is_saved(
    shop, callback, error
):
    out = shop.new_folder()
    with pytest.raises(error):
        shop.train(shop.model(DENSE), out, callbacks=callback)
    assert [path.name for path in out.glob("checkpoints/*")] == ["step-00000001"]


def test_the_callers_modes_and_random_numbers_neither_matter_nor_change(shop):
    model, expected = shop.model(DENSE), shop.baseline(shop.model(DENSE))
    before = torch.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            out = shop.train(model)
            assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu")
            assert torch.empty(1).is_meta and torch.empty(1).dtype == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.get_rng_state().equal(before)
    assert_same_trajectory(out, expected, rel=0)


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": 1}, "'learning_rate' is not an option"),
        ({"seq_length": 8}, "Did you mean 'seq_len'"),
        ({"steps": 2.5}, "whole number"),
        ({"objective": "ppo"}, "one of sft, dpo"),
        ({"model": torch.nn.Linear(1, 1)}, "save_pretrained"),
        ({"data": iter([])}, "list_iterator"),
        ({"data": {"text": ["a", "b"]}}, "Dataset.from_dict"),
        ({"data": ["A text."]}, "A text goes in a row"),
        ({"data": []}, "--data FILE is required"),
        ({"callbacks": ["print"]}, "A callback is a function"),
        ({"data_weights": [1, 2]}, "2 weights for 1 --data"),
        ({"data_weights": "nan"}, "must be a number"),
        ({"eval_split": 1.5}, "share below 1"),
        ({"keep_best": True}, "needs a validation loss"),
        ({"tracker": "wanb"}, "Did you mean 'wandb'"),
        ({"tp": 2, "objective": lambda x, _, lock=LOCK: x.sum()}, "cannot be sent"),
    ],
)
def test_a_mistaken_keyword_is_named(shop, tmp_path, options, message):
    given = {**DEFAULTS, "model": shop.model(DENSE), "data": shop.data, "out": tmp_path}
    with pytest.raises(sw.UsageError, match=message):
        sw.train(**given | options)
