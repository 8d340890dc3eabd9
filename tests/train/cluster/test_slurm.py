"""examples/slurm.sh under a real Slurm of one node, on a host that has only loopback."""

import os
import re
import shutil
import time

import pytest

from tests.manual import ROOT
from tests.train.cluster.forked import wait_until
from tests.train.cluster.hosts import Host, require_namespaces
from tests.train.common import DENSE, assert_same_trajectory, column

pytestmark = pytest.mark.cluster

SETTINGS = """
ClusterName=test
SlurmctldHost=alder
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=alder CPUs=2 State=UNKNOWN
PartitionName=all Nodes=alder Default=YES State=UP
"""
RUN = {"steps": 6, "eps": 1e-4}
# In the job's first life, step 2 lasts until the signal, and then for longer than torchrun waits.
SLOW_STEP = """
import os, signal, time
if "LOCAL_RANK" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
    from shardwise.train.trainer import Trainer
    def train_step(self, data, step, real=Trainer.train_step):
        if step == 2:
            signal.pause()
            time.sleep(35)
        return real(self, data, step)
    Trainer.train_step = train_step
"""


@pytest.fixture
def slurm(tmp_path):
    """Runs a command of Slurm's."""
    if absent := [x for x in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(x)]:
        pytest.skip(f"needs {', '.join(absent)}, from munge, slurmctld, slurmd and slurm-client")
    require_namespaces()
    host, key = Host("alder", tmp_path), tmp_path / "key"
    host.resolve({"alder": "127.0.0.1"})
    # Slurm resolves no name on a host whose only address is 127.0.0.1.
    host.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    (tmp_path / "slurm.conf").write_text(SETTINGS.format(folder=tmp_path))
    key.write_bytes(os.urandom(128))
    key.chmod(0o600)
    variables = {"SLURM_CONF": str(tmp_path / "slurm.conf")}

    def run(*command, **more):
        return host.run(*command, **variables, **more).strip()

    try:
        files = [f"--{name}-file={tmp_path / name}" for name in ("key", "pid", "seed", "log")]
        host.start("munged", "--foreground", "--force", f"--socket={tmp_path}/munge", *files)
        wait_until((tmp_path / "munge").exists)
        for daemon in ("slurmctld", "slurmd"):
            host.start(daemon, "-D", **variables)
        wait_until(lambda: run("sinfo", "--noheader", "--format=%T") == "idle")
        yield run
        run("scancel", "--partition=all")
        wait_until(lambda: not run("squeue", "--noheader"))
    finally:
        host.close()


@pytest.fixture
def submit(shop, slurm, tmp_path):
    def submit(*, variables=None, **options):
        (tmp_path / "run.toml").touch()
        flags = shop.flags(shop.model(DENSE), tmp_path / "run", **RUN, **options)
        machine = "--nodes=1 --gpus-per-node=0 --cpus-per-task=2 --time=4 --signal=USR1@150"
        job = [ROOT / "examples/slurm.sh", tmp_path / "run.toml", tmp_path / "run", *flags]
        variables = {"RANKS_PER_NODE": "2", **(variables or {})}
        sbatch = ["sbatch", "--parsable", f"--output={tmp_path}/%j.log", *machine.split()]
        number = slurm(*sbatch, *job, **variables)
        wait_until(lambda: time.sleep(1) or not slurm("squeue", "--noheader"), 800)
        return slurm("scontrol", "show", "job", number), (tmp_path / f"{number}.log").read_text()

    return submit


def test_a_job_is_signalled_saves_queues_itself_and_resumes(shop, submit, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(SLOW_STEP)
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    job, log = submit(variables={"PYTHONPATH": path})
    assert "JobState=COMPLETED" in job and "Restarts=1" in job, log
    told = "dp=2.*Saved step 2 of 6 and stopped on a signal.*Resuming from step 2.*Finished 6 steps"
    assert re.search(told, log, re.DOTALL), log
    assert_same_trajectory(tmp_path / "run", shop.baseline(shop.model(DENSE), **RUN))


def test_a_job_that_is_refused_or_stops_as_asked_is_not_queued_again(submit, tmp_path):
    job, log = submit(eval_data="/absent.jsonl")
    assert "JobState=FAILED" in job and "Restarts=0" in job and "does not exist" in log
    job, log = submit(stop_at=2)
    assert "JobState=COMPLETED" in job and "Restarts=0" in job, log
    job, log = submit()
    assert "JobState=COMPLETED" in job and "Resuming from step 2" in log
    assert column(tmp_path / "run", "step") == [1, 2, 3, 4, 5, 6]
