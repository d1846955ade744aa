#!/usr/bin/env bash
# Runs every check. Arguments are passed to pytest.
set -euo pipefail
EXTRAS=test
source "$(dirname "$0")/environment.sh"

ruff check .
ruff format --check .
mypy
lint-imports
pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
