#!/usr/bin/env bash
# Runs every check. Arguments are passed to pytest.
# To test the lowest versions that pyproject.toml allows, install with these as pip's --constraint:
#   sed -nE 's/.*"([a-z0-9-]+)>=([0-9.]+)[",].*/\1==\2/p' pyproject.toml
set -euo pipefail
EXTRAS=test
source "$(dirname "$0")/environment.sh"

# The GGUF tests run the real llama.cpp, and are skipped without it. It goes last on PATH, so that
# the other programs that come with it shadow none.
if ! command -v llama-perplexity > /dev/null && command -v micromamba > /dev/null; then
  llama="$PWD/.venv/llama.cpp"
  [ -x "$llama/bin/llama-perplexity" ] ||
    micromamba create --yes --quiet --prefix "$llama" --override-channels -c conda-forge 'llama.cpp=*=cpu*' ||
    echo "llama.cpp could not be installed, so its tests will be skipped." >&2
  export PATH="$PATH:$llama/bin"
fi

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
