#!/usr/bin/env bash
# The paper's Table 1: five rules and five seeds at 440M, and their report.
# Arguments are passed on, for example dry_run=true. Run it again to resume.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

sweep_and_report train experiment=paper_440m "$@"
