"""Stopping and going on, and what a run's folder refuses."""

import errno
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardwise import UsageError, convert_checkpoint
from shardwise.train.faults import RunFailed
from shardwise.train.job.checkpoints import saving
from shardwise.train.job.folder import RunFolder
from tests.train.common import DENSE, MOE, assert_same_trajectory, column, write_samples


def weights(out):
    return load_file(out / "model" / "model.safetensors")


def checkpoints(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


@pytest.mark.parametrize(
    ("family", "options", "before", "after"),
    [
        (MOE, {}, {"ep": 2}, {"tp": 2, "pp": 2}),
        (MOE, {"lora": 2}, {"tp": 2, "dp": 2}, {"ep": 3}),
        (DENSE, {}, {"pp": 3}, {}),
        (DENSE, {}, {}, {"dp": 2, "tp": 2}),
    ],
)
def test_a_run_goes_on_under_another_layout(shop, family, options, before, after):
    model = shop.model(family)
    out = shop.train(model, stop_at=5, **options, **before)
    assert column(out, "step") == [1, 2, 3, 4, 5] and not (out / "model").exists()
    shop.train(model, out, **options, **after)
    assert_same_trajectory(out, shop.baseline(model, **options))


@pytest.mark.parametrize(
    "options", [{}, {"dp": 2, "pp": 2, "ep": 2}, {"tp": 2, "dtype": "bf16", "lora": 2}]
)
def test_under_the_same_layout_it_goes_on_bit_for_bit(shop, options):
    model = f"{shop.model(MOE)}/config.json"
    out = shop.train(model, shop.train(model, stop_at=5, **options), **options)
    expected = shop.baseline(model, **options)
    assert_same_trajectory(out, expected, rel=0)
    torch.testing.assert_close(weights(out), weights(expected), rtol=0, atol=0)


def test_a_finished_run_says_so_and_changes_nothing(shop, capfd):
    out = shop.baseline(shop.model(DENSE))
    before = (out / "metrics.jsonl").read_bytes()
    capfd.readouterr()
    shop.train(shop.model(DENSE), out, tp=2)
    assert "finished" in capfd.readouterr().out
    assert (out / "metrics.jsonl").read_bytes() == before


@pytest.fixture(scope="module")
def stopped_run(shop):
    return shop.train(shop.model(DENSE), stop_at=5, save_every=2)


@pytest.fixture
def stopped(stopped_run, tmp_path):
    return shutil.copytree(stopped_run, tmp_path / "run")


def test_old_checkpoints_are_pruned(stopped):
    assert checkpoints(stopped) == ["step-00000004", "step-00000005"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5}, "--lr was 0.002 and is now 0.5"),
        ({"steps": 12}, "--steps was 10 and is now 12"),
        ({"seed": 4, "batch": 2}, "--batch was 6.*--seed was 3"),
        ({"pack": False}, "--data gives other tokens"),
        ({"lora": 2, "allow_changes": True}, "--lora 0, not 2"),
        ({"steps": 4, "allow_changes": True}, "before step 5"),
    ],
)
def test_a_change_that_alters_the_result_is_named(shop, stopped, change, message):
    with pytest.raises(UsageError, match=message):
        shop.train(shop.model(DENSE), stopped, **change)
    assert column(stopped, "step") == [1, 2, 3, 4, 5]


def test_models_and_data_are_compared_by_content(shop, stopped, tmp_path):
    other_data = write_samples(tmp_path / "other.jsonl", 45, seed=9)
    with pytest.raises(UsageError, match="--data"):
        shop.train(shop.model(DENSE), stopped, data=(other_data,))
    with pytest.raises(UsageError, match="--model"):
        shop.train(shop.model(DENSE, seed=1), stopped)
    moved = str(shutil.copytree(shop.model(DENSE), tmp_path / "moved"))
    shop.train(moved, stopped, data=(str(shutil.copy(shop.data, tmp_path)),))
    assert_same_trajectory(stopped, shop.baseline(shop.model(DENSE)), rel=0)


def test_a_change_can_be_allowed(shop, stopped, capfd):
    shop.train(shop.model(DENSE), stopped, steps=7, allow_changes=True)
    assert "--steps was 10 and is now 7" in capfd.readouterr().err
    assert column(stopped, "step") == list(range(1, 8))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage", "layout"),
    [
        ("rank-00000.safetensors", flip_a_bit, {"dp": 2}),
        ("rank-00000.safetensors", lambda path: os.truncate(path, 1000), {}),
        ("manifest.json", flip_a_bit, {}),
        ("manifest.json", os.remove, {}),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    shop, stopped, capfd, name, damage, layout
):
    damage(stopped / "checkpoints" / "step-00000005" / name)
    with (stopped / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    shop.train(shop.model(DENSE), stopped, **layout)
    # Workers write to the terminal that they started with, which capfd may not see.
    assert layout or "falls back to step 4" in capfd.readouterr().err
    assert "step-00000005.damaged-1" in checkpoints(stopped)
    assert_same_trajectory(stopped, shop.baseline(shop.model(DENSE)))
    assert len([json.loads(line) for line in (stopped / "metrics.jsonl").open()]) == 10


def test_with_no_whole_checkpoint_the_run_does_not_start_over(shop, stopped):
    for path in stopped.glob("checkpoints/*/rank-00000.safetensors"):
        flip_a_bit(path)
    with pytest.raises(UsageError, match="Every checkpoint"):
        shop.train(shop.model(DENSE), stopped)
    assert checkpoints(stopped) == ["step-00000004", "step-00000005"]


def test_a_full_disk_leaves_the_last_checkpoint_whole(shop, stopped, monkeypatch):
    def write_to_a_full_device(folder, *_):
        (folder / "rank-00000.safetensors").write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(RunFailed, match=r"step 6.*No space left"):
        patch.setattr(saving, "write_rank", write_to_a_full_device)
        shop.train(shop.model(DENSE), stopped, save_every=1, keep=1)
    assert checkpoints(stopped) == ["step-00000004", "step-00000005"]
    shop.train(shop.model(DENSE), stopped)
    assert_same_trajectory(stopped, shop.baseline(shop.model(DENSE)), rel=0)


@pytest.mark.parametrize("layout", [{}, {"pp": 2}])
def test_a_loss_that_is_not_finite_saves_nothing(shop, stopped, layout):
    with pytest.raises(RunFailed, match=r"gave a .* of (nan|inf)"):
        shop.train(shop.model(DENSE), stopped, lr=1e30, allow_changes=True, **layout)
    assert checkpoints(stopped) == ["step-00000004", "step-00000005"]


def test_weights_that_an_update_has_ruined_are_not_saved(shop, stopped):
    with pytest.raises(RunFailed, match="not finite"):
        shop.train(shop.model(DENSE), stopped, lr=1e40, allow_changes=True, save_every=1, keep=1)
    assert checkpoints(stopped) == ["step-00000004", "step-00000005"]


def test_the_time_limit_saves_and_asks_to_be_run_again(shop):
    out = shop.train(shop.model(DENSE), time_limit=0.0, dp=2)
    assert checkpoints(out) == ["step-00000001"]


def test_a_folder_in_use_is_refused(shop, stopped):
    with RunFolder(stopped).locked(), pytest.raises(UsageError, match=f"process {os.getpid()}"):
        shop.train(shop.model(DENSE), stopped)


def test_a_model_with_no_run_behind_it_is_never_replaced(shop, tmp_path):
    shutil.copytree(shop.model(DENSE), tmp_path / "model")
    with pytest.raises(UsageError, match="would replace it"):
        shop.train(str(tmp_path / "model"), tmp_path)


def test_lora_notices_a_base_that_changed_in_one_element(shop, tmp_path, capfd):
    base = shutil.copytree(shop.model(DENSE), tmp_path / "base")
    out = shop.train(str(base), lora=2, stop_at=1)
    tensors = {name: t.clone() for name, t in load_file(base / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][7, 0] += 1
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(UsageError, match="embed_tokens"):
        shop.train(str(base), out, lora=2)
    shop.train(str(base), out, lora=2, stop_at=2, allow_changes=True)
    assert "although model.embed_tokens" in capfd.readouterr().err


def test_a_megatron_checkpoint_or_another_run_can_be_the_model(shop, tmp_path):
    model = shop.model("qwen3")
    convert_checkpoint(model, tmp_path / "megatron", to="megatron", pp=3)
    out = shop.train(str(tmp_path / "megatron"), steps=2)
    assert_same_trajectory(out, shop.baseline(model, steps=2), rel=0)
    from_run, from_export = (shop.train(str(path), steps=1) for path in (out, out / "model"))
    assert_same_trajectory(from_run, from_export, rel=0)
