#!/usr/bin/env bash
# The paper's Figure 3: twelve rules and three seeds at 128M and 256M, and their report.
# Arguments are passed on, for example dry_run=true. Run it again to resume.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

sweep_and_report train experiment=paper_screen "$@"
