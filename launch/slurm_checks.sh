#!/usr/bin/env bash
# Starts a private one-node Slurm cluster, and takes both launch paths through a time limit on it.
# It needs root and Debian's package slurm-wlm. See docs/sweeps.md.
set -euo pipefail
EXTRAS=test
source "$(dirname "$0")/environment.sh"

exec python -u -m tools.machine.slurm "$@"
