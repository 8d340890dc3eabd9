"""Validation losses, the best checkpoint, and scoring a model without training it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import shardwise as sw
from shardwise.cli.main import app
from tests.train.common import (
    DENSE,
    MOE,
    assert_same_trajectory,
    assert_same_weights,
    column,
    documents_of,
    load,
    mean_loss,
    pairs,
)

OTHER = [{"text": text} for text in ("Quite other words.", "And THESE, too?")]
# The validation loss falls and then rises: the model learns that these letters are all there are.
OVERFITS = {"eval_data": [{"text": "ab cde XYZW QRST"}], "eval_every": 2, "steps": 12, "lr": 2e-2}


def transformers_loss(shop, folder, *sets):
    datasets = map(shop.dataset, sets)
    rows = [row for each in datasets for row in documents_of(each.batch(range(len(each))))]
    return pytest.approx(mean_loss(load(folder), rows).item(), rel=1e-5)


def test_each_set_has_its_loss_before_the_first_step_and_after_the_last(shop):
    sets, start = {"near": shop.held_out, "far": OTHER}, shop.model(MOE)
    run = shop.run(start, eval_data=sets, steps=2)
    assert [record["step"] for record in run.metrics] == [1, 2]
    for record, name, folder in zip(
        run.metrics, ("initial_eval_loss", "eval_loss"), (start, run.model), strict=True
    ):
        assert record[name] == transformers_loss(shop, folder, *sets.values())
        for label, data in sets.items():
            assert record[f"{name}/{label}"] == transformers_loss(shop, folder, data)


def test_evaluating_gives_what_the_run_logged_on_any_layout_and_writes_nothing(shop, tmp_path):
    config, out = tmp_path / "run.yaml", shop.new_folder()
    values = shop.values(shop.model(MOE), str(out), eval_split=0.2, lora=2, steps=2, keep_best=True)
    config.write_text(json.dumps(values))
    before = sw.evaluate(config=config, ep=2)
    assert not out.exists()
    first, last = sw.train(config=config).metrics
    assert before == {"eval_loss": pytest.approx(first["initial_eval_loss"], rel=1e-5)}
    flags = ["evaluate", str(config), "--model", str(out / "adapter"), "--pp", "2", "--json"]
    printed = CliRunner().invoke(app, flags, catch_exceptions=False).stdout
    assert json.loads(printed) == {"eval_loss": pytest.approx(last["eval_loss"], rel=1e-5)}


def test_evaluating_dpo_needs_the_reference_and_gives_the_runs_numbers(shop):
    options = {"objective": "dpo", "eval_data": pairs(5, seed=1)}
    run = shop.run(shop.model(DENSE), data=pairs(12), steps=2, **options)
    with pytest.raises(sw.UsageError, match="--reference"):
        sw.evaluate(model=run.model, **options)
    scored = sw.evaluate(model=run.model, reference=shop.model(DENSE), **options)
    assert scored == pytest.approx({name: run.metrics[-1][name] for name in scored}, abs=1e-5)
    assert {"eval_loss", "eval_margin", "eval_accuracy"} < scored.keys()


def test_the_best_checkpoint_outlives_pruning_and_a_resume_and_is_exported(shop, capsys):
    options, out = {"keep_best": True, "keep": 1, "save_every": 1, **OVERFITS}, shop.new_folder()
    shop.run(shop.model(DENSE), out, stop_at=9, **options)
    run = shop.run(shop.model(DENSE), out, **options)
    lowest, step = min((x["eval_loss"], x["step"]) for x in run.metrics if "eval_loss" in x)
    assert run.best_step == step < 9
    assert sorted(int(path.name[5:]) for path in out.glob("checkpoints/*")) == [step, 12]
    assert lowest == transformers_loss(shop, run.model, OVERFITS["eval_data"])
    assert shop.run(shop.model(DENSE), out, **options) == run
    assert "This run is finished" in capsys.readouterr().out
    last = shop.run(shop.model(DENSE), out, **OVERFITS)
    assert last.metrics[-1]["eval_loss"] == transformers_loss(
        shop, last.model, OVERFITS["eval_data"]
    )


def test_the_best_checkpoint_outlives_a_resume_without_the_option(shop):
    options, out = {"keep": 1, "save_every": 1, **OVERFITS}, shop.new_folder()
    best = shop.run(shop.model(DENSE), out, stop_at=9, keep_best=True, **options).best_step
    shop.run(shop.model(DENSE), out, **options)
    assert shop.run(shop.model(DENSE), out, keep_best=True, **options).best_step == best < 9


def test_a_damaged_best_gives_way_and_a_lower_loss_that_is_lost_is_told(shop, capsys):
    options, out = {"keep_best": True, "keep": 1, **OVERFITS}, shop.new_folder()
    best = shop.run(shop.model(DENSE), out, stop_at=9, **options).best_step
    (file,) = out.glob(f"checkpoints/step-*0{best}/*.safetensors")
    file.write_bytes(file.read_bytes()[:9000].ljust(file.stat().st_size, b"x"))
    run = shop.run(shop.model(DENSE), out, **options)
    assert run.best_step == 12
    assert run.metrics[-1]["eval_loss"] == transformers_loss(shop, run.model, OVERFITS["eval_data"])
    assert f"lower at step {best}, which has no checkpoint" in capsys.readouterr().err


def test_a_name_of_a_validation_set_never_stands_for_training_data(shop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("math").mkdir()
    shutil.copy(shop.data, "math")
    out = shop.train(shop.model(DENSE), data="math", eval_data={"math": OTHER}, stop_at=1)
    assert column(out, "loss") == column(shop.baseline(shop.model(DENSE)), "loss")[:1]
    with pytest.raises(sw.UsageError, match="what --eval-split calls its set"):
        shop.run(shop.model(DENSE), eval_data={"split": OTHER}, eval_split=2)


def test_a_mixture_with_a_split_of_each_source_resumes_on_any_layout(shop):
    options = {"data": [shop.data, Path(shop.held_out)], "eval_split": 2, "steps": 4, "eps": 1e-4}
    out = shop.train(
        shop.model(DENSE), data_weights=np.array([0.25, 0.75]), stop_at=2, dp=2, **options
    )
    with pytest.raises(sw.UsageError, match="--data gives other"):
        shop.run(shop.model(DENSE), out, data_weights="1,1", **options)
    run = shop.run(shop.model(DENSE), out, data_weights="1,3", **options)
    assert {"eval_loss/split/train", "eval_loss/split/held_out"} < run.metrics[-1].keys()
    expected = shop.train(shop.model(DENSE), data_weights="25%,75%", **options)
    assert_same_trajectory(out, expected)
    assert_same_weights(out, expected)


def test_an_empty_set_is_left_out_beside_others_and_refused_alone(shop, capsys):
    empty, model = [{"text": " "}], shop.model(DENSE)
    assert sw.evaluate(model=model, data=[empty, OTHER]) == sw.evaluate(model=model, data=OTHER)
    assert "A validation set is left out" in capsys.readouterr().err
    with pytest.raises(sw.UsageError, match="nothing to train on"):
        sw.evaluate(model=model, data=empty)
