"""`make tpu-check`, as far as it goes without a TPU."""

import subprocess
import sys
from pathlib import Path

import pytest

from scripts import tpu_check


def test_without_a_tpu_it_says_so(capsys):
    assert tpu_check.with_jax(rehearse=False) == tpu_check.NO_TPU
    assert "finds no TPU" in capsys.readouterr().out


def test_a_failure_does_not_stop_the_other_steps(capsys):
    assert tpu_check.attempt({"first": lambda: 1 / 0, "second": lambda: None}) == 1
    assert "ok      second" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_the_rehearsal_passes():
    command = [sys.executable, "-m", "scripts.tpu_check", "--rehearse"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "megablox" in done.stdout and "experts in torch.bfloat16" in done.stdout
