#!/usr/bin/env bash
# The paper's Figures 1 and 2, on its seven models. Most are gated: run `hf auth login` first.
# Arguments are passed on, for example reference.purge=true. Run it again to resume.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

sweep_and_report diagnose experiment=paper_diagnostics "$@"
