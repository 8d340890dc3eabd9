#!/usr/bin/env bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=64 --mem=0
#SBATCH --time=04:00:00 --signal=USR1@900
#SBATCH --requeue --open-mode=append
#
# Usage: sbatch examples/slurm.sh CONFIG OUT [FLAGS], where every node sees OUT.
#
# Fifteen minutes before its limit the job is signalled. It finishes its step, saves, and queues
# itself again. docs/clusters.md has more.
set -u
config=$1 out=$2
shift 2
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export HEAD

# shellcheck disable=SC2317  # srun calls it.
run_node() {
    local ranks=${RANKS_PER_NODE:-$SLURM_GPUS_ON_NODE}
    export OMP_NUM_THREADS=$((SLURM_CPUS_PER_TASK > ranks ? SLURM_CPUS_PER_TASK / ranks : 1))
    # Torchrun kills its ranks 30 seconds after a signal, which would cut a save short. So it
    # ignores this one, and the ranks get it from here.
    trap '' USR1
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" --nproc-per-node "$ranks" \
        --master-addr "$HEAD" --master-port $((20000 + SLURM_JOB_ID % 10000)) \
        -m shardwise train "$@" &
    local torchrun=$!
    trap 'pkill -USR1 -P "$torchrun"' USR1 TERM
    # A signal ends a wait too.
    while kill -0 "$torchrun" 2>/dev/null; do wait "$torchrun"; done
    wait "$torchrun"
}
export -f run_node

newest_checkpoint() {
    find "$out/checkpoints" -maxdepth 1 -regex '.*/step-[0-9]*' 2>/dev/null | sort | tail -n 1
}
before=$(newest_checkpoint)

# Some versions of srun do not inherit --cpus-per-task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    bash -c 'run_node "$@"' run_node "$config" --out "$out" "$@"
status=$?

# Torchrun hides the ranks' exit status of 75, so the folder says whether to go on. A job that
# saved nothing is not queued again: it would fail in the same way.
if [ "$status" != 0 ] && [ "$(newest_checkpoint)" != "$before" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
