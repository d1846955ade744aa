# Sourced by the other scripts: enters the checkout and its .venv, which it makes if need be.
# PYTHON chooses the interpreter (3.11 to 3.13), and EXTRAS the optional dependencies.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate

wanted="$PWD $(cat pyproject.toml constraints.txt | cksum)"
stamp=".venv/installed${EXTRAS:+-$EXTRAS}"
if [ ! -f "$stamp" ] || [ "$(cat "$stamp")" != "$wanted" ]; then
  echo "Installing geoalloc into .venv, which takes a few minutes." >&2
  pip install --quiet --no-compile --constraint constraints.txt --editable ".${EXTRAS:+[$EXTRAS]}"
  # pip would compile on one core, tests and all. Some packages ship files that are not valid Python.
  python -m compileall -qq -j 0 -x '/tests/' .venv/lib || true
  echo "$wanted" > "$stamp"
fi

# Prints the root that these arguments set, or else the default.
root_in() {
  local argument root=outputs
  for argument in "$@"; do
    case "$argument" in root=*) root="${argument#root=}" ;; esac
  done
  echo "$root"
}

is_dry_run() {
  case " $* " in *" dry_run=true "* | *" --help "*) return 0 ;; *) return 1 ;; esac
}

# Runs a sweep of the verb $1 and reports on it, even if some of its jobs failed.
sweep_and_report() {
  local status=0
  geoalloc "$@" --multirun || status=$?
  if [ "$status" -le 1 ] && ! is_dry_run "$@"; then
    geoalloc report root="$(root_in "$@")" || status=1
  fi
  return "$status"
}
