#!/usr/bin/env bash
# Runs every check. Arguments are passed to pytest.
set -euo pipefail
EXTRAS=test
source "$(dirname "$0")/environment.sh"

ruff check .
ruff format --check .
lint-imports
python -m compileall -q geoalloc  # hundreds of test processes import it

mypy &  # it takes one core for a minute
types=$!
status=0
pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@" || status=$?
wait "$types" || { status=$?; echo "mypy failed; see above." >&2; }
exit "$status"
