#!/usr/bin/env bash
# Checks a new machine within ten minutes, and writes one file to attach to a bug report.
# --help lists the options, and docs/install.md the checks.
set -euo pipefail
EXTRAS=test
source "$(dirname "$0")/environment.sh"

exec python -u -m tools.machine.check "$@"
