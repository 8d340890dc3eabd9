"""Ranks write an export together, and it is the one that a process alone writes."""

import json
import shutil
import signal
import time
import zlib
from functools import partial

import pytest

import shardwise as sw
from shardwise.checkpoint.hf import folder as hf
from shardwise.train.job import entry
from shardwise.train.job.export import weights
from tests.train.cluster import hooks
from tests.train.common import DENSE, MOE, load

SHORT = {"steps": 2}
SWEEP = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(hf, "SHARD_BYTES", hooks.SHARD_BYTES)


@pytest.fixture
def unexported(shop, tmp_path):
    def make(model=None, **options):
        trained = shop.baseline(model or shop.model(DENSE), **SHORT, **options)
        skipped = shutil.ignore_patterns("model", "adapter", "base", "finished.json")
        return shutil.copytree(trained, tmp_path / "run", ignore=skipped)

    return make


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_as_converted(out, **options):
    sw.convert_checkpoint(out, out.with_name("converted"), to="hf", **options)
    assert files(out / "model") == files(out.with_name("converted"))
    record = json.loads((out / ".written.json").read_text())
    for name, data in files(out / "model").items():
        assert record[f"model/{name}"] == [zlib.crc32(data)]
    assert (out / "finished.json").exists() and not list(out.rglob(".*.export"))


def weights_by(log):
    lines = (line.split() for line in log.splitlines() if line.startswith("wrote"))
    return [name for line in lines for name in line if name.endswith(".safetensors")]


def test_each_rank_writes_a_share_of_a_merged_model_and_its_base(shop, ranks, unexported, capfd):
    model, options = f"{shop.model(MOE)}/config.json", {"lora": 2, "export_dtype": "bf16"}
    options["lr"] = 1e-4  # So small an update that rounding it earns a warning.
    out, rounding = unexported(model, **options), capfd.readouterr().err.partition("Rounding")[2]
    run = ranks(3, partial(hooks.while_exporting, {}), model=model, **SHORT, **options)
    assert run.finish() == [0, 0, 0], run.log(0)
    shares = [weights_by(run.log(rank)) for rank in range(3)]
    assert all(shares) and sum(map(len, shares)) == len(list(out.glob("*/model-*")))
    assert_as_converted(out, dtype="bf16")
    assert files(out / "base") == files(shop.baseline(model, **SHORT, **options) / "base")
    assert rounding and rounding.splitlines()[0] in run.log(0)
    load(out / "model")


def test_no_rank_times_out_while_another_writes(ranks, unexported):
    out, slow = unexported(), {1: partial(time.sleep, 5)}
    run = ranks(2, partial(hooks.while_exporting, slow), timeout=4, **SHORT)
    assert run.finish() == [0, 0], run.log(0)
    assert_as_converted(out)


@pytest.mark.exhaustive
def test_a_rank_that_would_cut_the_model_otherwise_writes_nothing(ranks, unexported):
    out, run = unexported(), ranks(2, hooks.with_other_shards_on_rank_1, **SHORT)
    assert run.finish() == [0, 0], run.log(0)
    assert not weights_by(run.log(1)) and "the first rank writes their share" in run.log(0)
    assert_as_converted(out)


@pytest.mark.parametrize(
    ("fault", "statuses", "message"),
    [
        (hooks.fill_the_disk, [2, 2], "No space left on device"),
        pytest.param(partial(hooks.die, signal.SIGTERM), [75, 75], "Stopped.", marks=SWEEP),
        pytest.param(hooks.die, [1, -signal.SIGKILL], "error: Rank 1 on", marks=SWEEP),
    ],
    ids=["full", "stopped", "killed"],
)
def test_one_ranks_fault_leaves_no_model(shop, ranks, unexported, fault, statuses, message):
    out, run = unexported(), ranks(2, partial(hooks.while_exporting, {1: fault}), **SHORT)
    assert run.finish() == statuses, run.log(0)
    assert message in run.log(0) and "Traceback" not in run.log(0)
    assert not [path for path in out.iterdir() if "model" in path.name or "finished" in path.name]
    assert_as_converted(shop.train(shop.model(DENSE), out, **SHORT))


@pytest.mark.exhaustive
def test_a_best_checkpoint_that_is_damaged_gives_way_to_the_next(shop, ranks, tmp_path):
    out, unlike = tmp_path / "run", tmp_path / "unlike.jsonl"
    unlike.write_text('{"text": "ab cde XYZW QRST"}')
    options = {"eval_data": unlike, "eval_every": 2, "steps": 12, "lr": 2e-2}
    best = shop.run(shop.model(DENSE), out, stop_at=9, keep_best=True, keep=1, **options).best_step
    (file,) = out.glob(f"checkpoints/step-*0{best}/*.safetensors")
    file.write_bytes(file.read_bytes()[:9000].ljust(file.stat().st_size, b"x"))
    run = ranks(2, partial(hooks.while_exporting, {}), switches=["--keep-best"], keep=1, **options)
    assert run.finish() == [0, 0], run.log(0)
    assert f"The best checkpoint, of step {best}, is damaged" in run.log(0)
    assert_as_converted(out)


def test_our_own_launcher_starts_writers_for_a_model_of_many_files(shop, unexported, monkeypatch):
    out, started, real = unexported(), [], entry.launch

    def launch(function, size, **options):
        started.append(size)
        return real(partial(hooks.in_small_shards, function), size, **options)

    monkeypatch.setattr(entry, "launch", launch)
    monkeypatch.setattr(weights, "WRITERS", 1)
    monkeypatch.setattr(weights, "warn", pytest.fail)
    sw.train(**shop.values(shop.model(DENSE), out, dp=2, **SHORT))
    assert started == [2, 2]
    assert_as_converted(out)
