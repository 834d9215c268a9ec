#!/bin/bash
# Trains on a Slurm cluster, and requeues itself before the time limit until the run has finished.
#
#   sbatch scripts/train.slurm RUN_FOLDER scripts/train.py lm --data ... --steps 100000
#
# Submit it from the checkout, with the virtual environment active. RUN_FOLDER must be on a shared disk.
# LAUNCH_CONFIG chooses the strategy, for example accelerate_configs/fsdp.yaml.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

out=${1:?give the run folder, then the script and its flags}
shift
launch=(
    --config_file "${LAUNCH_CONFIG:-accelerate_configs/multi_node.yaml}"
    --num_machines "$SLURM_NNODES"
    --num_processes $((SLURM_NNODES * ${PROCESSES_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}))
    --main_process_ip "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
    --main_process_port $((20000 + SLURM_JOB_ID % 10000))
)

# A stop file of ours that the run never got to would stop the next job at once. The user's own has no such text.
ours="the time limit of a Slurm job"
remove_our_stop_file() { if grep -qsxF "$ours" "$out/STOP"; then rm -f "$out/STOP"; fi; }
remove_our_stop_file

# Slurm warns only this shell. The stop file reaches every rank, with no launcher's deadline in between.
requeue=
# shellcheck disable=SC2329  # the trap calls it
on_warning() {
    if [[ ! -e $out/STOP ]]; then
        requeue=yes
        mkdir -p "$out"
        echo "$ours" > "$out/STOP"
    fi
}
# SIGTERM comes from scancel, or at the limit itself if the stop is slow. Then there is no time to wait for the run.
# shellcheck disable=SC2329
on_termination() {
    requeue=
    remove_our_stop_file
    if [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --states all --format %r) == TimeLimit ]]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
}
trap on_warning USR1
trap on_termination TERM

# From Slurm 22.05 on, srun does not take --cpus-per-task from the job, and would give each node one core.
# shellcheck disable=SC2016  # each node expands its own number
srun --kill-on-bad-exit=0 --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' - "${launch[@]}" "$@" --out "$out" &
job=$!
# A trap ends a wait early, so wait again until the job is really over.
status=0
wait "$job" || status=$?
while kill -0 "$job" 2>/dev/null; do
    status=0
    wait "$job" || status=$?
done

remove_our_stop_file
if [[ $status != 0 && $requeue ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
