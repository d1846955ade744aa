#!/usr/bin/env bash
# topo_hyper beside its matched controls, reported against uniform and against topo_hyper.
# Arguments are passed on, for example dry_run=true. Run it again to resume.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

status=0
sweep_and_report train experiment=controls "$@" || status=$?
if [ "$status" -le 1 ] && ! is_dry_run "$@"; then
  root="$(root_in "$@")"
  geoalloc report root="$root" baseline=topo_hyper out="$root/report-topo_hyper"
fi
exit "$status"
