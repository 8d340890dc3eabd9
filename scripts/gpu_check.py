"""Does all that needs a real GPU, in under ten minutes.

It runs from a bare checkout, with the machine's own torch, Triton and transformers, and no network.
The exit status is 0 if every step passed, 1 if one did not, and 2 if it could not start.
"""

import argparse
import math
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from scripts.gpu_training import Failed, Skipped, Trainings

ROOT = Path(__file__).resolve().parents[1]
STAGES = ("first-use", "suites", "training", "graphs", "kernels", "benchmarks", "steps")
BENCHMARKS = {"benchmarks": "gpu", "steps": "gpu_step"}
SUITES = ("softmax", "matmul", "attention", "fused")
DTYPES = ("bfloat16", "float16", "float32")
# For each stage, its functions in tests/gpu/checks.py, and the dtypes to run them in.
CHECKS = {
    "first-use": {"first_use": DTYPES},
    "graphs": dict.fromkeys(("torch_compile", "cuda_graph", "host_reads"), ("bfloat16",)),
    "kernels": {
        "experts": DTYPES,
        "gmm": DTYPES,
        "quantized_gmm": ("bfloat16",),
        "quantized_experts": ("bfloat16",),
        "softmax": DTYPES,
        "attention": DTYPES,
        "fused": DTYPES,
        "tf32": ("float32",),
        "torch_backend": ("bfloat16",),
    },
}
# Steps that share the GPU must end by this share of the time, to leave some for the benchmarks.
SHARED_TIME = 0.6
# Tried first, so that a missing package costs seconds of a rented machine and not the whole check.
_IMPORTS = "import cloudpickle, shardwise.cli.main, shardwise.train.job.loop"


class Session:
    """Runs each step in processes of its own, since a fault on a GPU spoils the whole process."""

    def __init__(self, options):
        self.rehearse, self.out, self.jobs = options.rehearse, options.out.resolve(), options.jobs
        self.tiny = ["--tiny"] * self.rehearse
        self.deadline = math.inf
        # The carried packages are built for the GPU host's Python, which a rehearsal's may not be.
        path = [str(ROOT / "src"), str(ROOT), *[str(ROOT / "build/gpu-deps")] * (not self.rehearse)]
        path.append(os.environ.get("PYTHONPATH"))
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "TRITON_INTERPRET": str(int(self.rehearse)),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONWARNINGS": "error:Shardwise is using its slow reference kernels on cuda,"
            "error:Shardwise is using torch's slower kernels,error:Shardwise is decoding",
            **({"CUDA_VISIBLE_DEVICES": ""} if self.rehearse else {}),
        }

    def python(self, name, *arguments, **environment):
        """The output of `python arguments`, which is also kept in a file."""
        log = self.out / f"{name.replace(' ', '-')}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, "-u", *map(str, arguments)],
                cwd=ROOT,
                env=self.environment | environment,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            problem = process.wait(min(self.deadline - time.monotonic(), 1e6)) and "it failed"
        except subprocess.TimeoutExpired:
            problem = "it ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        output = log.read_text(errors="replace")
        if problem:
            raise Failed("\n".join([f"{problem}; {log} ends:", *output.splitlines()[-25:]]))
        return output

    def run(self, steps):
        """Runs {name: function} side by side, and says whether none failed."""
        with ThreadPoolExecutor(self.jobs) as pool:
            return all(list(pool.map(self._attempt, steps, steps.values())))

    def _attempt(self, name, step):
        start = time.monotonic()
        try:
            verdict, detail = "ok", step(name) or ""
        except Skipped as reason:
            verdict, detail = "SKIPPED", str(reason)
        except Failed as reason:
            verdict, detail = "FAILED", str(reason)
        line = f"{verdict:8}{name} ({time.monotonic() - start:.0f} s)\n{detail}"
        print(line.rstrip(), flush=True)
        return verdict != "FAILED"

    def checks(self, name, checks, dtype):
        self.python(name, "-m", "tests.gpu.checks", *self.tiny, "--dtype", dtype, *checks)

    def suites(self, name):
        """The ops' shared test suites. Most of their time is compiling, so they are dealt out."""
        if missing := [package for package in ("pytest", "hypothesis") if not find_spec(package)]:
            raise Skipped(f"this Python lacks {' and '.join(missing)}")
        pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
        chosen = "triton and window_is_inclusive" if self.rehearse else "triton"
        folders = [f"tests/ops/{op}" for op in SUITES] + ["tests/ops/test_triton_decode.py"]
        if self.rehearse:
            folders = ["tests/ops/softmax/test_cases.py"]
        listing = self.python(name, *pytest, "--collect-only", "-k", chosen, *folders)
        tests = [
            line for line in listing.splitlines() if line.startswith("tests/") and "::" in line
        ]
        shares = min(self.jobs, len(tests))

        def run_share(share):
            output = self.python(f"{name} {share}", *pytest, *tests[share::shares])
            return f"        {output.splitlines()[-1]}"

        with ThreadPoolExecutor(shares) as pool:
            return "\n".join(pool.map(run_share, range(shares)))

    def benchmarks(self, name, module):
        rounds = ["--rounds", 1 if self.rehearse else 3]
        results = ["--json", self.out / f"{module}.json"]
        return self.python(name, "-m", f"benchmarks.{module}", *self.tiny, *rounds, *results)


def check_steps(session, stages):
    """A step for each check and dtype. A rehearsal saves time with one for all."""
    pairs = [
        (name, dtype)
        for stage in stages
        for name, dtypes in CHECKS.get(stage, {}).items()
        for dtype in dtypes
    ]
    groups = [([name], dtype) for name, dtype in pairs]
    if session.rehearse and pairs:
        groups = [(list(dict(pairs)), "float32")]
    return {
        f"{' '.join(names)} in {dtype}": partial(session.checks, checks=names, dtype=dtype)
        for names, dtype in groups
    }


def shared_steps(session, stages):
    """Those that may use the GPU at the same time, the longest first."""
    steps = {"op suites": session.suites} if "suites" in stages else {}
    if "training" in stages:
        steps |= Trainings(session).steps()
    return steps | check_steps(session, stages)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check", help="for logs")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 12))
    parser.add_argument("--seconds", type=float, help="the limit in all: 570, none to rehearse")
    options = parser.parse_args()
    if options.seconds is None:
        options.seconds = math.inf if options.rehearse else 570
    if options.jobs < 1:
        parser.error(f"--jobs {options.jobs} runs nothing: pass 1 or more.")
    for package in ("torch", "triton", "transformers"):
        if not find_spec(package):
            parser.error(f"{sys.executable} lacks {package}. Use a Python that has it.")
    if not options.rehearse:
        import torch

        if not torch.cuda.is_available():
            parser.error("torch finds no CUDA device. Pass --rehearse to try the logic on the CPU.")
    return options


def main():
    start, options = time.monotonic(), parse_options()
    session = Session(options)
    session.out.mkdir(parents=True, exist_ok=True)
    session.deadline = start + SHARED_TIME * options.seconds
    if not session.run({"imports": lambda name: session.python(name, "-c", _IMPORTS)}):
        return 2
    # Every process makes the first-use check. Run ahead, it compiles those kernels once for all.
    ahead = [stage for stage in options.only if stage == "first-use" and not options.rehearse]
    passed = session.run(check_steps(session, ahead))
    passed &= session.run(shared_steps(session, [s for s in options.only if s not in ahead]))
    session.deadline = start + options.seconds
    for stage, module in BENCHMARKS.items():
        if stage in options.only:
            passed &= session.run({stage: partial(session.benchmarks, module=module)})
    what = "The rehearsal on the CPU" if options.rehearse else "The GPU check"
    verdict = "passed" if passed else "FAILED"
    print(f"{what} {verdict} in {time.monotonic() - start:.0f} s. Logs are in {session.out}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
