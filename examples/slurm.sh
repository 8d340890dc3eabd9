#!/usr/bin/env bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@900
#SBATCH --requeue --open-mode=append
#
# Usage: sbatch examples/slurm.sh CONFIG OUT, where every node sees OUT.
#
# Fifteen minutes before the job's end, Slurm signals torchrun, which passes the signal on. The
# ranks finish their step and save. Torchrun would kill them after 30 seconds, so it is given
# nearly all of those minutes.
set -u
config=$1 out=$2
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
newest_checkpoint() { find "$out/checkpoints" -maxdepth 1 -name 'step-*' 2>/dev/null | sort | tail -n 1; }
before=$(newest_checkpoint)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
    --rdzv-backend c10d --rdzv-endpoint "$head_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    --signals-to-handle SIGTERM,SIGINT,SIGUSR1 --shutdown-timeout 840 \
    -m shardwise train "$config" --out "$out"
status=$?

# Torchrun hides the ranks' exit status of 75, so the folder says whether to go on. A job that
# saved nothing is not queued again: it would fail in the same way.
if [ ! -e "$out/finished.json" ] && [ "$(newest_checkpoint)" != "$before" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
