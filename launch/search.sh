#!/usr/bin/env bash
# What is the best FFN shape, and did geometry predict it? A day's study on one RTX A6000.
# A direct search at an untuned rate, then topo_hyper and a second corpus. --dry-run prices it.
# Run it again to resume.
# Arguments are passed on, and size= replaces the whole model below.
# SECOND holds the settings of the corpus on which the choice is scored afterwards.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

model=(
  size=small size.name=28m size.layers=12 size.hidden=384 size.heads=6 size.width=1024
  size.multiple=64 size.context=512 size.vocab=8192 size.needs_gpu=true
  train.tokens=2e8 train.batch_size=64 train.microbatch=auto train.val_tokens=2e6
)
case " $* " in *" size="*) model=() ;; esac
root="$(root_in root=outputs/search "$@")"
settings=(
  "${model[@]}" recipe=muon train.runs_per_card=2 seed=300 search.confirm_seeds=16 root="$root" "$@"
)
read -ra second <<< "${SECOND:-data=fineweb_edu data.max_tokens=2e6}"

if is_dry_run "$@"; then
  echo "The search alone. topo_hyper and the control add as many runs as the confirmation has." >&2
  exec geoalloc search "${settings[@]}"
fi
geoalloc search "${settings[@]}"

# A search that has ended only prints its verdict again.
verdict="$(geoalloc search "${settings[@]}" 2> /dev/null | sed -n 's/^Search: //p')"
read -r protocol first confirmed tilt bow seeds <<< "$(python - "$verdict" <<'PYTHON'
import json, sys
found = json.load(open(sys.argv[1]))
seeds = ",".join(map(str, found["confirmation_seeds"]))
print(found["protocol"], found["exploration_seeds"][0], found["confirmed"], found["asked_tilt"], found["asked_bow"], seeds)
PYTHON
)"

# The same measurement on a model of our own, which puts its rules on the map.
uniform=("$root"/runs/*-"$protocol"/uniform-*/seed"$first")
geoalloc measure "${settings[@]}" reference.source="${uniform[0]}"

if [ -n "$seeds" ]; then  # there are none if uniform itself was chosen
  geoalloc train -m "${settings[@]}" seed="$seeds" allocation=topo_hyper
  if [ "$confirmed" = True ]; then
    geoalloc train -m "${settings[@]}" seed="$seeds" train.width_scaling=fan_in \
      allocation=shape allocation.tilt="$tilt" allocation.bow="$bow"
  fi
  fresh=(root="$root" protocol="$protocol" seed="$seeds" allocation=shape)
  geoalloc evaluate "${fresh[@]}" name=second "${second[@]}"
  geoalloc report "${fresh[@]}" metric=second
fi
geoalloc report root="$root"
