#!/usr/bin/env bash
# The study of docs/study.md: a ladder, and then the paper's rule and a shape without a first FFN
# on all three of its rungs. It needs Debian's packages linux-doc-6.1 and python3.11-doc.
# --dry-run prices the ladder. Run it again to resume.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
source launch/study_text.sh
root="$(root_in root=outputs/ladder "$@")"
copy_text "${root%/}-text" manuals

settings=(
  size=study size.hidden=192 size.heads=8 size.width=512 size.multiple=2 train.tokens=16.4M
  recipe=muon train.val_tokens=131072 data=files data.path="${root%/}-text"
  allocation.floor=0 seed=400 search.hours=2
  train.runs_per_card=2 logger=csv root="$root" "$@"
)
geoalloc search "${settings[@]}"
if ! is_dry_run "$@"; then
  python -m tools.study "${settings[@]}"
  geoalloc report root="$root"
fi
