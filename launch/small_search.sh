#!/usr/bin/env bash
# launch/search.sh at a size that two CPU cores can train. Its runs are in docs/study/.
# It needs Debian's packages linux-doc-6.1, python3.11-doc and fortunes. Run it again to resume.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
source launch/study_text.sh
root="$(root_in root=outputs/study "$@")"
copy_text "${root%/}-text" manuals
copy_text "${root%/}-fortunes" fortunes

export OMP_NUM_THREADS=1
export SECOND="data=files data.path=${root%/}-fortunes data.max_tokens=262144"
exec launch/search.sh size=study train.tokens=1536000 data=files data.path="${root%/}-text" \
  logger=csv root="$root" "$@"
