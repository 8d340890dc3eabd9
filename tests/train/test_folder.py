"""A run tries its folder before step 1, and replaces only what it wrote there."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from shardwise import UsageError
from shardwise.checkpoint.hf import folder as hf
from shardwise.train.faults import RunFailed
from tests.train.common import DENSE, assert_same_trajectory, column

SHORT = {"steps": 2, "lora": 2}
WEIGHTS = ["model/model.safetensors", "adapter/adapter_model.safetensors"]


@pytest.fixture(params=["as written", "with no record"])
def finished(request, shop, tmp_path):
    out = shutil.copytree(shop.baseline(shop.model(DENSE), **SHORT), tmp_path / "run")
    if request.param == "with no record":
        (out / ".written.json").unlink(missing_ok=True)
    return out


def test_another_export_keeps_the_users_files(shop, finished, capfd, monkeypatch):
    theirs = ["model/README.md", "model/gguf/q4.gguf", "adapter/README.md", "model/tokenizer.json"]
    for name in theirs:
        (finished / name).parent.mkdir(exist_ok=True)
        (finished / name).write_text(name)
    monkeypatch.setattr(hf, "SHARD_BYTES", 50_000)
    shop.train(shop.model(DENSE), finished, export_dtype="bf16", **SHORT)
    assert [(finished / name).read_text() for name in theirs[:3]] == theirs[:3]
    (kept,) = finished.rglob("*.kept*")
    assert kept.read_text() == theirs[3] and kept.name in capfd.readouterr().err
    assert not (finished / WEIGHTS[0]).exists()
    shard = load_file(min(finished.glob("model/model-*.safetensors")))
    assert {tensor.dtype for tensor in shard.values()} == {torch.bfloat16}


@pytest.mark.parametrize("name", WEIGHTS)
def test_an_export_that_lost_its_weights_is_made_again(shop, finished, name):
    before = (finished / name).read_bytes()
    (finished / name).unlink()
    shop.train(shop.model(DENSE), finished, **SHORT)
    assert (finished / name).read_bytes() == before and not list(finished.rglob("*.kept*"))


def test_an_edited_configuration_outlives_another_export(shop, finished):
    edited = (finished / "model/config.json").read_text().replace("{", '{"mine": 1,', 1)
    (finished / "model/config.json").write_text(edited)
    shop.train(shop.model(DENSE), finished, export_dtype="bf16", **SHORT)
    assert (finished / "model/config.json.kept-1").read_text() == edited


def test_an_adapter_finds_its_own_base_after_a_move(shop, tmp_path):
    model = f"{shop.model(DENSE)}/config.json"
    moved = shop.train(model, **SHORT).rename(tmp_path / "moved")
    config = json.loads(
        (shop.train(model, moved, **SHORT) / "adapter/adapter_config.json").read_text()
    )
    assert config["base_model_name_or_path"] == str(moved / "base")


def test_damaged_weights_are_made_again_and_an_edited_setting_is_left(shop, tmp_path, capfd):
    out = shutil.copytree(shop.baseline(shop.model(DENSE), **SHORT), tmp_path / "run")
    (out / "model/generation_config.json").write_text("{}")
    shop.train(shop.model(DENSE), out, **SHORT)
    assert (out / "model/generation_config.json").read_text() == "{}"
    assert "has changed since" in capfd.readouterr().err
    before = (out / WEIGHTS[0]).read_bytes()
    (out / WEIGHTS[0]).write_bytes(before[:-8] + bytes(8))
    shop.train(shop.model(DENSE), out, **SHORT)
    assert (out / WEIGHTS[0]).read_bytes() == before


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metrics.jsonl", '{"step": 1, "loss": 2.5}\n'),
        ("metrics.jsonl", "accuracy 0.9"),
        ("finished.json", '{"by": "another tool"}'),
    ],
)
def test_another_programs_file_is_refused_and_kept(shop, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=f"{name} holds what no run"):
        shop.train(shop.model(DENSE), tmp_path)
    assert (tmp_path / name).read_text() == content


def test_a_picture_and_notes_in_an_old_checkpoint_are_kept(shop, tmp_path):
    (tmp_path / "training.png").write_text("theirs")
    shop.train(shop.model(DENSE), tmp_path, stop_at=1, keep=1)
    (tmp_path / "checkpoints/step-00000001/assets/notes.txt").write_text("theirs")
    shop.train(shop.model(DENSE), tmp_path, stop_at=2, keep=1)
    kept = sorted(
        path.name
        for path in tmp_path.rglob("*")
        if path.is_file() and path.read_bytes() == b"theirs"
    )
    assert kept == ["notes.txt", "training.png.kept-1"]


@pytest.mark.parametrize("layout", [{}, {"dp": 2}])
def test_a_folder_that_cannot_be_saved_in_is_found_before_step_1(shop, tmp_path, layout):
    (tmp_path / "checkpoints").write_text("not a folder")
    with pytest.raises(UsageError, match=r"could not save .* did not start"):
        shop.train(shop.model(DENSE), tmp_path, **layout)
    assert column(tmp_path, "step") == []


def test_the_room_that_a_run_needs_is_known_before_step_1(shop, tmp_path, monkeypatch):
    options = {"steps": 4, "save_every": 1}
    files = (path for path in shop.baseline(shop.model(DENSE), **options).rglob("*.safetensors"))
    checkpoint, _, export = sorted(map(os.path.getsize, files), reverse=True)
    assert 2 * checkpoint + export < 3 * checkpoint

    def with_room(free):
        usage = SimpleNamespace(total=10**12, free=int(free))
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
        return shop.train(shop.model(DENSE), tmp_path, **options)

    with pytest.raises(RunFailed, match=r"needs .* has space for"):
        with_room(2.9 * checkpoint)
    assert column(tmp_path, "step") == []
    assert column(with_room(3 * checkpoint), "step") == [1, 2, 3, 4]


def test_a_token_cache_of_zeros_is_made_again(shop, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path))
    out = shop.train(shop.model(DENSE), stop_at=5)
    (ids,) = tmp_path.glob("data/*/ids")
    ids.write_bytes(bytes(ids.stat().st_size))
    shop.train(shop.model(DENSE), out)
    assert_same_trajectory(out, shop.baseline(shop.model(DENSE)), rel=0)


def test_less_data_than_a_batch_is_warned_of(shop, tmp_path, capfd):
    (tmp_path / "a.jsonl").write_text((json.dumps({"text": "abc"}) + "\n") * 3)
    options = {"data": (str(tmp_path / "a.jsonl"),), "pack": False, "steps": None}
    for batch in (8, 3):
        shop.train(shop.model(DENSE), batch=batch, **options)
        assert ("3 rows, less than one --batch" in capfd.readouterr().err) == (batch == 8)


def test_eval_data_inside_the_data_folder_is_not_trained_on(shop, tmp_path):
    _, held_out = (
        str(shutil.copy(file, tmp_path / name))
        for file, name in ((shop.data, "a.jsonl"), (shop.held_out, "b.jsonl"))
    )
    out = shop.train(shop.model(DENSE), data=(str(tmp_path),), eval_data=(held_out,), steps=2)
    assert column(out, "loss") == column(shop.baseline(shop.model(DENSE), steps=2), "loss")
