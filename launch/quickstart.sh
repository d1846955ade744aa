#!/usr/bin/env bash
# Measures GPT-2, trains three rules on three seeds at a toy size, and prints the paired table.
# It needs no GPU and no account. Arguments are passed on, for example root=/tmp/quickstart.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

# Under recipe=adamw so small a model leaves a plateau at a chance moment, which drowns any rule.
# Two runs at once use two cores better than two threads do, at steps as short as these.
sweep_and_report train seed=0,1,2 allocation=uniform,cosine,topo_hyper size=tiny data=sample \
  recipe=muon size.context=64 train.tokens=204800 train.runs_per_card=2 "$@"
