#!/usr/bin/env bash
# The AdamW runs in docs/study_runs.csv: eight rules and six seeds, in about two hours on two cores.
# It needs Debian's packages linux-doc-6.1 and python3.11-doc. Run it again to resume.
# Arguments are passed on. With a GPU, try: WORKERS=1 launch/study.sh size=small train.tokens=2e7
set -euo pipefail
source "$(dirname "$0")/environment.sh"
root="$(root_in root=outputs/study "$@")"
text="${root%/}-text"

source launch/study_text.sh
copy_text "$text" manuals

settings=(experiment=study data=files data.path="$text" root="$root" "$@")
if is_dry_run "$@"; then
  exec geoalloc train --multirun "${settings[@]}"
fi
geoalloc prepare "${settings[@]}"

# So small a model gains nothing from a second thread. Each worker takes the next free run.
export OMP_NUM_THREADS=1
trap 'kill $(jobs -p) 2> /dev/null; wait; exit 130' INT TERM
workers=()
for _ in $(seq "${WORKERS:-2}"); do
  geoalloc train --multirun "${settings[@]}" &
  workers+=($!)
done
status=0
for worker in "${workers[@]}"; do
  wait "$worker" || status=$?
done

geoalloc report root="$root"
geoalloc report root="$root" baseline=topo_hyper out="$root/report-topo_hyper"
exit "$status"
