#!/usr/bin/env bash
# Benchmarks training beside stock transformers and litgpt. Arguments are passed on:
#   launch/benchmark.sh size=small
# On a 48 GB card, with as many contenders at a time as it can hold:
#   launch/benchmark.sh size=128m --rounds 11
#   launch/benchmark.sh size=440m --rounds 11 --rules= --peers "stock eager"
#   launch/benchmark.sh size=440m --rounds 11 --rules= --peers "stock compiled,litgpt compiled"
#   launch/benchmark.sh size=440m --rounds 11 --rules topo_hyper,gromov_raw --peers=
set -euo pipefail
EXTRAS=test
source "$(dirname "$0")/environment.sh"

# litgpt's own requirements clash with ours, and its model needs none of those that do.
litgpt=.venv/litgpt
[ -d "$litgpt" ] || pip install --quiet --no-deps --target "$litgpt" litgpt==0.5.13 jsonargparse==4.41.0
python -m tools.benchmarks.training --litgpt "$litgpt" data=sample "$@"
