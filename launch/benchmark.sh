#!/usr/bin/env bash
# Benchmarks training beside stock transformers and litgpt. Arguments are passed on:
#   launch/benchmark.sh size=small
set -euo pipefail
EXTRAS=test
source "$(dirname "$0")/environment.sh"

# litgpt's own requirements clash with ours, and its model needs none of those that do.
litgpt=.venv/litgpt
[ -d "$litgpt" ] || pip install --quiet --no-deps --target "$litgpt" litgpt==0.5.13 jsonargparse==4.41.0
python -m tests.benchmarks.training --litgpt "$litgpt" data=sample "$@"
