#!/usr/bin/env bash
# A whole sweep in one Slurm allocation, which requeues itself at the time limit. From the checkout:
#   .venv/bin/geoalloc prepare experiment=paper_440m     # where there is a network
#   sbatch launch/sweep.sbatch experiment=paper_440m
# GEOALLOC_PYTHON names another Python than .venv's. sbatch's own options change the request.
#SBATCH --job-name=geoalloc
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=48G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -uo pipefail
python="${GEOALLOC_PYTHON:-.venv/bin/python}"
attempt=$((${SLURM_RESTART_COUNT:-0} + 1))
most_attempts=100

# From Slurm 22.05, an srun inside GEOALLOC_PYTHON would get one CPU without this.
[ -z "${SLURM_CPUS_PER_TASK:-}" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"
echo "Slurm job ${SLURM_JOB_ID:-}, attempt $attempt, on $HOSTNAME. Log: $(readlink /proc/$$/fd/1)"
if ! command -v "$python" > /dev/null; then
  echo "There is no $python. Submit from the checkout, or set GEOALLOC_PYTHON." >&2
  exit 1
fi

"$python" -m geoalloc.train --multirun "$@" &
sweep=$!
warned=false
trap 'warned=true; kill -USR1 "$sweep"' USR1
trap 'kill -TERM "$sweep"' TERM INT

# A trapped signal ends `wait` at once, while the run is still saving.
until
  wait "$sweep"
  status=$?
  ! kill -0 "$sweep" 2>/dev/null
do :; done

if "$warned" && [ "$status" -gt 1 ]; then
  if [ "$attempt" -lt "$most_attempts" ]; then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "Not requeued after $attempt attempts. Submit it again, with a longer --time." >&2
  fi
elif [ "$status" -le 1 ] && [[ ! " $* " =~ (dry_run=[tl]|--dry-run) ]]; then
  root=outputs
  for argument in "$@"; do
    case "$argument" in root=*) root="${argument#root=}" ;; esac
  done
  "$python" -m geoalloc.report "root=$root" || status=1
fi
exit "$status"
