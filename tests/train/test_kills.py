"""`kill -9` at random moments of saves, and a disk that really fills: `make test-kills`."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from shardwise.checkpoint import open_training
from shardwise.train.faults import RunFailed
from tests.train.common import MOE, assert_same_trajectory, assert_same_weights, column, name_of
from tests.train.test_saving import checkpoints, wait_until, whole

pytestmark = pytest.mark.large


def is_saving(out):
    return any(out.glob("checkpoints/.step-0*.partial"))


def kill_during_a_save(command, out, rng, victim):
    """Lets one save end, to time it. Gives the newest step that was seen whole, and the output."""
    before = whole(out)[-1:]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as run:
        try:
            wait_until(lambda: whole(out)[-1:] > before and not is_saving(out))
            family = psutil.Process(run.pid).children(recursive=True)
            workers = [each.pid for each in family if each.ppid() != run.pid]
            wait_until(lambda: is_saving(out))
            started = time.monotonic()
            wait_until(lambda: not is_saving(out))
            seconds = time.monotonic() - started
            wait_until(lambda: is_saving(out))
            time.sleep(rng.uniform(0, seconds))
            seen = whole(out)[-1]
            pids = {"all": [-run.pid], "launcher": [run.pid], "worker": workers or [run.pid]}
            os.kill(rng.choice(pids[victim]), signal.SIGKILL)
            return seen, run.communicate(timeout=60)[0]
        finally:
            if run.poll() is None:
                os.killpg(run.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("layout", "kills"), [({}, 9), ({"ep": 2}, 8), ({"pp": 2}, 8)], ids=name_of
)
def test_kills_during_saves_lose_nothing(shop, layout, kills):
    model, out, rng = shop.model(MOE, intermediate_size=1024), shop.new_folder(), random.Random(0)
    options = {"steps": 1000, "batch": 2, "save_every": 2, "keep": 1, **layout}
    options |= {"eval_data": shop.held_out, "eval_every": 6}
    flags = [*shop.flags(model, out, **options), "--keep-best"]
    victims, resumed = itertools.cycle(["all", "worker", "launcher"]), None
    while kills:
        command = [sys.executable, "-u", "-m", "shardwise", "train", *flags]
        seen, output = kill_during_a_save(command, out, rng, next(victims))
        assert "damaged" not in output
        assert resumed is None or f"Resuming from step {resumed}." in output
        for path in out.glob("checkpoints/step-*"):
            open_training(path).verify()
        resumed = whole(out)[-1]
        assert resumed >= seen and column(out, "step")[:resumed] == [*range(1, resumed + 1)]
        kills -= is_saving(out)  # One that came after the save's end does not count.
    options |= {"keep_best": True, "stop_at": resumed + 5}
    shop.train(model, out, **options)
    # Never interrupted, and with a blocking save of only the last step and each best one.
    expected = shop.train(model, background_save=False, **options | {"save_every": 1000})
    assert checkpoints(out) == checkpoints(expected)
    assert_same_trajectory(out, expected, rel=0)
    for file in expected.glob("checkpoints/*/rank-*"):
        assert (out / file.relative_to(expected)).read_bytes() == file.read_bytes()


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


@pytest.mark.parametrize("layout", [{}, {"ep": 2}], ids=name_of)
def test_a_disk_that_fills_during_a_save_stops_the_run_and_loses_nothing(shop, small_disk, layout):
    model, out, filler = shop.model(MOE), small_disk / "run", small_disk / "filler"
    options = {"steps": 60, "save_every": 20, "keep": 1, **layout}

    def fill(record):
        if record["step"] == 40:
            wait_until(lambda: checkpoints(out) == ["20"])
            filler.write_bytes(bytes(shutil.disk_usage(out).free - 100_000))

    with pytest.raises(RunFailed, match=r"^Could not write the .*No space left on device"):
        shop.train(model, out, callbacks=[fill], background_save=True, **options)
    assert whole(out) == [20] and column(out, "step")[-1] < 50
    filler.unlink()
    shop.train(model, out, **options)
    assert checkpoints(out) == ["60"]
    assert_same_trajectory(out, shop.baseline(model, **options), rel=0)
    assert_same_weights(out, shop.baseline(model, **options), atol=0)
