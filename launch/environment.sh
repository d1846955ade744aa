# Sourced by the other scripts: enters the checkout and its .venv, which it makes if need be.
# PYTHON chooses the interpreter (3.11 to 3.13), and EXTRAS the optional dependencies.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate

wanted="$PWD $(cat pyproject.toml constraints.txt | cksum)"
stamp=".venv/installed${EXTRAS:+-$EXTRAS}"
if [ ! -f "$stamp" ] || [ "$(cat "$stamp")" != "$wanted" ]; then
  echo "Installing geoalloc into .venv, which takes a few minutes." >&2
  pip install --quiet --constraint constraints.txt --editable ".${EXTRAS:+[$EXTRAS]}"
  echo "$wanted" > "$stamp"
fi

# Trains a sweep and reports on it, even if some of its jobs failed.
sweep_and_report() {
  local status=0 argument where=()
  for argument in "$@"; do
    case "$argument" in root=*) where=("$argument") ;; esac
  done
  geoalloc train --multirun "$@" || status=$?
  case " $* " in *" dry_run=true "*) return "$status" ;; esac
  [ "$status" -gt 1 ] || geoalloc report ${where[@]+"${where[@]}"}
  return "$status"
}
