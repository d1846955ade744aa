# Sourced by the other scripts: enters the checkout and its .venv, which install.sh makes if need be.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
EXTRAS="${EXTRAS:-}" launch/install.sh || return
source .venv/bin/activate

# Prints the root that these arguments set, or else the default.
root_in() {
  local argument root=outputs
  for argument in "$@"; do
    case "$argument" in root=*) root="${argument#root=}" ;; esac
  done
  echo "$root"
}

is_dry_run() {
  case " $* " in *" dry_run="[tl]* | *" --dry-run "* | *" --help"*) return 0 ;; *) return 1 ;; esac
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
