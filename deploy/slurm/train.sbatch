#!/usr/bin/env bash
# sbatch --nodes N deploy/slurm/train.sbatch FLAG...
#
# Runs one job on an allocation, with the FLAGs of `zerod submit`: a coordinator on the first node,
# and a `zerod worker` for each task. Five minutes before the time limit it saves and requeues
# itself, and then goes on from that checkpoint. It also saves when it is preempted or cancelled.
# `zerod` must be on PATH, and the job's files below ZEROD_ROOT (default: the folder of the sbatch
# command).
#SBATCH --job-name=zerod
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

host=$(hostname)
# Every node must see the credentials.
run=$(mktemp -d "${ZEROD_RUN_DIR:-$HOME}/.zerod-$SLURM_JOB_ID-XXXXXX")
coordinator=
children=()
finish() {
  kill "${children[@]}" 2>/dev/null || true
  kill -KILL "$coordinator" 2>/dev/null || true
  rm -rf "$run"
}
trap finish EXIT

zerod credentials "$run/secrets" --host "$host" >/dev/null
# Slurm may signal every process at once, and no save is made without the coordinator.
exec {addresses}< <(trap '' HUP INT TERM && exec zerod serve --credentials "$run/secrets/coordinator" \
  --state "$run/state" --listen 0.0.0.0:0 --http off)
coordinator=$!
read -r -u "$addresses" address
export ZEROD_COORDINATOR=$host:${address##*:} ZEROD_CREDENTIALS=$run/secrets/operator
unset ZEROD_TOKEN

worker=(zerod worker --credentials "$run/secrets/worker" --root "${ZEROD_ROOT:-$SLURM_SUBMIT_DIR}")
# Each task has as many workers as it has devices.
devices=$(srun "${worker[@]}" --list-devices)
workers=$(wc -l <<<"$devices")
if [[ $devices == *cuda* ]] && ((${SLURM_NTASKS:-0} > SLURM_JOB_NUM_NODES)); then
  echo "warning: a node has several tasks, as with --gpus-per-task, so NCCL may not see the other" \
    "tasks' GPUs, and then fails or does without NVLink. Use one task a node, with --gpus-per-node" >&2
fi
srun --kill-on-bad-exit=0 --wait=0 "${worker[@]}" &
pool=$!
children+=("$pool")

[[ " $* " == *" --workers"[\ =]* ]] || set -- --workers "$workers" "$@"
job=$(zerod submit "$@")
echo "To steer it: ZEROD_COORDINATOR=$ZEROD_COORDINATOR ZEROD_CREDENTIALS=$ZEROD_CREDENTIALS zerod status $job"

# Fails if the job ends instead, or cannot save.
pause() {
  zerod pause "$job" || return
  until [[ $(zerod status "$job" --json) =~ \"state\":\ *\"(paused|succeeded|failed|cancelled)\" ]]; do
    sleep 1
  done
  [[ ${BASH_REMATCH[1]} == paused ]]
}
requeue() {
  pause || return 0
  scontrol requeue "$SLURM_JOB_ID"
  exit
}
# Slurm itself requeues a job that it has preempted.
stop() {
  trap '' HUP INT TERM USR1
  pause || true
  exit $((128 + $(kill -l "$1")))
}
trap requeue USR1
trap 'stop HUP' HUP
trap 'stop INT' INT
trap 'stop TERM' TERM

zerod watch "$job" &
watcher=$!
children+=("$watcher")
while kill -0 "$watcher" 2>/dev/null; do
  kill -0 "$pool" 2>/dev/null || { echo "every worker has ended" >&2 && exit 1; }
  sleep 1
done
wait "$watcher"
