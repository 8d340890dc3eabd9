"""The logic of `make gpu-check`, on the CPU."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from scripts import gpu_check, gpu_training
from tests.gpu import checks
from tests.gpu.device import needs_triton


def run_script(*arguments):
    command = [sys.executable, "-m", gpu_check.__name__, *map(str, arguments)]
    return subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True)


@pytest.fixture
def session(tmp_path):
    return gpu_check.Session(SimpleNamespace(rehearse=True, out=tmp_path, jobs=2))


@needs_triton
def test_the_rehearsal_passes_every_stage(tmp_path):
    process = run_script("--rehearse", "--jobs", 1, "--out", tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    passed = " ".join(line for line in process.stdout.splitlines() if line.startswith("ok"))
    for step in (*checks.CHECKS, "op suites", "training", "benchmarks", "steps"):
        assert step in passed
    assert len(json.loads((tmp_path / "gpu.json").read_text())["tables"]) == 5


@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_with_no_gpu_it_says_so_and_does_not_pass(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu_check.py"])
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main()
    assert "no CUDA device" in capsys.readouterr().err


@needs_triton
def test_a_package_that_cannot_be_imported_ends_it_at_once(tmp_path, monkeypatch):
    (tmp_path / "xopen.py").write_text("import what_xopen_needs")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--rehearse", "--only", "first-use"])
    assert gpu_check.main() == 2
    assert "what_xopen_needs" in (tmp_path / "build/gpu-check/imports.log").read_text()


def test_a_real_run_makes_every_check_in_its_own_process(session):
    session.rehearse = False
    steps = gpu_check.check_steps(session, gpu_check.STAGES)
    assert {name.split()[0] for name in steps} == set(checks.CHECKS)
    assert {f"experts in {dtype}" for dtype in gpu_check.DTYPES} <= set(steps)


def test_a_failed_step_is_shown_and_the_others_still_run(session, capsys):
    steps = {
        "bad": lambda name: session.python(name, "-c", "raise SystemExit('a wrong number')"),
        "good": lambda name: session.python(name, "-c", "pass"),
    }
    assert not session.run(steps)
    output = capsys.readouterr().out
    assert "FAILED  bad" in output and "a wrong number" in output and "ok      good" in output


def test_a_step_that_hangs_is_ended(session):
    session.deadline = 0
    with pytest.raises(gpu_check.Failed, match="out of time"):
        session.python("hang", "-c", "import time; time.sleep(3600)")


def test_suites_are_reported_as_skipped_without_hypothesis(session, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "find_spec", lambda package: package != "hypothesis")
    assert session.run({"op suites": session.suites})
    assert "SKIPPED op suites" in capsys.readouterr().out


@pytest.mark.parametrize("change", [{"loss": 5.1}, {"grad_norm": float("nan")}])
def test_training_that_strays_from_the_cpus_fails(change):
    cpu = [{"step": n, "loss": 5.0, "grad_norm": 1.0} for n in range(gpu_training.STEPS)]
    gpu_training.compare_runs(cpu, cpu, 1e-3)
    for gpu in ([*cpu[:-1], cpu[-1] | change], cpu[:-1]):
        with pytest.raises(gpu_check.Failed):
            gpu_training.compare_runs(cpu, gpu, 1e-3)


@pytest.mark.parametrize(("error", "message"), [(1e-3, "result 0"), (1e-6, "runs differ")])
def test_a_wrong_or_unsteady_kernel_fails(error, message):
    def op(x, backend):
        return x + error * torch.rand_like(x) * (backend == "triton")

    setting = checks.Setting(torch.float32, tiny=True)
    with pytest.raises(AssertionError, match=message):
        checks.assert_right_and_repeats(op, [setting.normal(100)], setting)
