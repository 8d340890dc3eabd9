"""The training stage of `gpu_check`: runs on the GPU must follow the CPU's in fp32."""

import json
import math
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

STEPS = 4
SIZES = {
    "vocab_size": 387,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
}
ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "mixtral": {**ROUTED, "router_aux_loss_coef": 0.01},
    "gpt_oss": {**ROUTED, "sliding_window": 24},
    "gemma2": {"sliding_window": 24, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "llama": {"num_hidden_layers": 4},
}
TOLERANCES = {"fp32": 1e-4, "bf16": 5e-2}


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


class Training(NamedTuple):
    model: str
    dtype: str
    flags: str = ""
    lora: int = 0
    ranks: int = 1
    resumes: bool = False
    has_compiler: bool = True
    objective: str = "sft"
    optimizer: str = "adamw"

    @property
    def baseline(self):
        """The same run in fp32 and on one process."""
        kept = {name: getattr(self, name) for name in ("lora", "objective", "optimizer")}
        return Training(self.model, "fp32", **kept)


TRAININGS = {
    "resumed": Training("mixtral", "fp32", resumes=True),
    "with recomputation": Training("mixtral", "bf16", "--recompute --micro-batch 1"),
    "LoRA": Training("mixtral", "fp32", lora=8),
    "LoRA in bf16": Training("mixtral", "bf16", lora=8),
    "sinks": Training("gpt_oss", "fp32"),
    "soft caps": Training("gemma2", "bf16"),
    "DPO": Training("mixtral", "fp32", objective="dpo", resumes=True),
    "without Triton": Training("mixtral", "bf16", has_compiler=False),
    "NCCL ep": Training("mixtral", "fp32", "--ep 2 --micro-batch 1", ranks=2, resumes=True),
    "NCCL dp": Training("mixtral", "bf16", "--dp 2 --micro-batch 1", ranks=2),
    "NCCL Muon": Training("mixtral", "fp32", "--ep 2", ranks=2, optimizer="muon"),
    "NCCL tp": Training("gemma2", "fp32", "--tp 2 --sequence-parallel", ranks=2),
    "NCCL pp and ep": Training("mixtral", "fp32", "--pp 2 --ep 2", ranks=4),
    "NCCL cp and replicas": Training("gpt_oss", "fp32", "--cp 2 --replicas 2", ranks=4),
    "NCCL vp": Training("llama", "fp32", "--pp 2 --vp 2 --micro-batch 1", ranks=2),
}


class Trainings:
    def __init__(self, session):
        self.session, self.folder = session, session.out / "runs"
        shutil.rmtree(self.folder, ignore_errors=True)
        for kind, settings in MODELS.items():
            (self.folder / kind).mkdir(parents=True)
            config = {"model_type": kind, **SIZES, **settings}
            (self.folder / kind / "config.json").write_text(json.dumps(config))
        texts = [" ".join(f"{n} x {i} = {n * i}." for i in range(1 + n % 7)) for n in range(100)]
        rows = {
            "sft": [{"text": text} for text in texts],
            "dpo": [{"prompt": "?", "chosen": text, "rejected": text[::-2]} for text in texts],
        }
        for name, its in rows.items():
            (self.folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, its)))
        self._baselines = {run.baseline: threading.Lock() for run in TRAININGS.values()}

    def steps(self):
        names = ["NCCL tp"] if self.session.rehearse else reversed(TRAININGS)
        return {f"training {name}": partial(self._compare, run=TRAININGS[name]) for name in names}

    def _compare(self, name, run):
        device = "cpu" if self.session.rehearse else "cuda"
        # bf16 is left for the trainer to choose, as it does on a GPU.
        flags = [
            "--device",
            device,
            *run.flags.split(),
            *["--dtype", "fp32"] * (run.dtype == "fp32"),
            *["--save-every", 1] * run.resumes,  # Through pinned memory, in the background.
        ]
        for ending in [["--stop-at", STEPS // 2]] * run.resumes + [[]]:
            output = self._train(name, run, *flags, *ending)
        if f"on {device} in {run.dtype}" not in output:
            raise Failed(f"the run did not say that it is on {device} in {run.dtype}:\n{output}")
        if not run.has_compiler and "torch's slower kernels" not in output:
            raise Failed(f"the run did not say that it fell back to torch's kernels:\n{output}")
        worst = compare_runs(self._baseline(run), self._metrics(name), TOLERANCES[run.dtype])
        return f"        within {worst:.0e} of the CPU"

    def _baseline(self, run):
        name = f"baseline {run.model} {run.lora} {run.objective} {run.optimizer}"
        with self._baselines[run.baseline]:
            if not (self.folder / name / "model").exists():
                self._train(name, run.baseline, "--device", "cpu")
        return self._metrics(name)

    def _metrics(self, name):
        return list(
            map(json.loads, (self.folder / name / "metrics.jsonl").read_text().splitlines())
        )

    def _train(self, name, run, *flags):
        """Rank 0's output."""
        command = [
            *("-m", "shardwise", "train", "--model", self.folder / run.model, "--lora", run.lora),
            *("--data", self.folder / f"{run.objective}.jsonl", "--out", self.folder / name),
            *("--objective", run.objective, "--optimizer", run.optimizer, "--timeout", 120),
            *("--steps", STEPS, "--batch", 4, "--seq-len", 128, "--lr", 1e-3, *flags),
        ]
        if not run.has_compiler:
            broken = {"CC": "false", "TRITON_CACHE_DIR": str(self.folder / "empty-cache")}
            return self.session.python(name, *command, PYTHONWARNINGS="", **broken)
        if run.ranks == 1:
            return self.session.python(name, *command)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]

        def start(rank):
            return self.session.python(
                f"{name} {rank}", *command, **_own_host(rank, run.ranks, port)
            )

        with ThreadPoolExecutor(run.ranks) as pool:
            first, *_ = pool.map(start, range(run.ranks))
        return first


def _own_host(rank, ranks, port):
    """NCCL lets ranks share one GPU if it takes them for separate hosts."""
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_HOSTID": f"host-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }


def compare_runs(cpu, gpu, tolerance):
    """The largest relative difference, if it is within the tolerance."""
    if not len(cpu) == len(gpu) == STEPS:
        raise Failed(f"{len(cpu)} steps on the CPU and {len(gpu)} on the GPU, of {STEPS}")
    worst = 0.0
    for right, ours in zip(cpu, gpu, strict=True):
        for key in ("loss", "grad_norm"):
            if not math.isclose(ours[key], right[key], rel_tol=tolerance):
                raise Failed(f"step {right['step']}: {key} is {ours[key]}, the CPU's {right[key]}")
            worst = max(worst, abs(ours[key] / right[key] - 1))
    return worst
