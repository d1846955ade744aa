#!/usr/bin/env bash
# Installs geoalloc into .venv, unless it is up to date. Every other script here runs it first.
# A torch that you already have is kept. docs/install.md explains these variables:
#   PYTHON=python3.12  EXTRAS=notebooks  TORCH_BUILD=cu126  TORCH_INDEX=URL
set -euo pipefail
cd "$(dirname "$0")/.."

wanted="$PWD $(cat pyproject.toml constraints.txt | cksum)"
stamp=".venv/installed${EXTRAS:+-$EXTRAS}"
up_to_date() { [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$wanted" ] && [ -x .venv/bin/python ]; }
up_to_date && exit 0
exec 9< .
flock 9 2> /dev/null || true  # two scripts may start at once; some file systems cannot lock
up_to_date && exit 0

say() { echo "$*" >&2; }
fail() { say "$@"; exit 1; }

is_supported() { "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2> /dev/null; }

# Sets torch, torch_cuda and torch_folder from the torch that Python $1 sees, without importing it.
find_torch() {
  read -r torch torch_cuda torch_folder <<< "$("$1" - <<'PYTHON'
import importlib.metadata, runpy
for found in list(importlib.metadata.distributions(name="torch"))[:1]:
    cuda = runpy.run_path(found.locate_file("torch/version.py")).get("cuda")
    print(found.version, cuda or "none", found.locate_file(""))
PYTHON
  )"
}

oldest_torch="$(sed -nE 's/.*"torch>=([0-9.]+)".*/\1/p' pyproject.toml)"
tested_torch="$(sed -n 's/^torch==//p' constraints.txt)"
torch_is_recent() { printf '%s\n' "$oldest_torch" "$torch" | sort --version-sort --check=quiet; }

# Whether the torch that was found can use the cards, if there are any.
torch_fits() {
  case "$(launch/torch_build.sh 2> /dev/null):$torch_cuda" in
    :*) return 0 ;;
    *:none | cu12*:13*) return 1 ;;
  esac
}

holds_packages() {
  compgen -G '.venv/lib/python*/site-packages/*.dist-info' | grep -vE '/(pip|setuptools)-[0-9]' > /dev/null
}

make_venv() {
  local python="${PYTHON:-python3}" lent=
  command -v "$python" > /dev/null || fail "There is no $python. Set PYTHON to Python 3.11 to 3.13."
  is_supported "$python" || fail "geoalloc needs Python 3.11 to 3.13, and $python is" \
    "$("$python" --version 2>&1 || true). Name another, as in: PYTHON=python3.12 launch/install.sh"
  find_torch "$python"
  if [ -n "$torch" ] && [ -z "${TORCH_BUILD:-}" ]; then
    if torch_is_recent && torch_fits; then
      lent="$torch_folder"
    else
      say "Your torch $torch is older than $oldest_torch or cannot use this GPU. It stays as it" \
        "is, and .venv gets its own."
    fi
  fi
  trap '[ -f "$stamp" ] || { rm -rf .venv; say "The install failed, and left no .venv."; }' EXIT
  "$python" -m venv .venv
  # .venv then sees that environment behind its own packages, and pip changes nothing in it.
  [ -z "$lent" ] || echo "$lent" > "$(echo .venv/lib/python*/site-packages)/your_torch.pth"
}

if [ -n "$(ls -A .venv 2> /dev/null)" ] && ! { is_supported .venv/bin/python && [ -f .venv/bin/activate ]; }; then
  if holds_packages || [ ! -f .venv/pyvenv.cfg ]; then
    fail ".venv has no working Python 3.11 to 3.13. Move or delete it, and run this again."
  fi
  rm -r .venv  # all that an attempt under a wrong Python leaves
fi
[ -x .venv/bin/python ] || make_venv
source .venv/bin/activate
[ -x .venv/bin/pip ] || python -m ensurepip --default-pip > /dev/null  # uv makes none

say "Installing geoalloc into .venv, which takes a few minutes."
# An older pip, such as Debian 12's, finds no typing-extensions on PyTorch's index.
pip install --quiet 'pip>=23.3' || say "Going on with $(pip --version)."
index="${TORCH_INDEX:-https://download.pytorch.org/whl}"
find_torch python
if [ -n "$torch" ]; then
  torch_is_recent || fail ".venv holds torch $torch, and geoalloc needs $oldest_torch or newer." \
    "Upgrade it, or remove it with: .venv/bin/pip uninstall torch"
  say "Keeping torch $torch, in $torch_folder."
  torch_fits || say "It cannot use this GPU. For a build that can, delete .venv and run this again."
  [ -z "${TORCH_BUILD:-}" ] || say "TORCH_BUILD counts only for a new .venv."
else
  build="${TORCH_BUILD:-$(launch/torch_build.sh)}"
  torch="$tested_torch"
  if [ "${build:-default}" != default ]; then
    torch+="+$build"
    say "Taking torch $torch from $index/$build."
    pip install --quiet --no-compile --index-url "$index/$build" "torch==$torch"
  fi
fi

{ grep -v '^torch==' constraints.txt || true; echo "torch==$torch"; } > .venv/constraints.txt
pip install --quiet --no-compile --constraint .venv/constraints.txt --editable ".${EXTRAS:+[$EXTRAS]}"
# pip would compile on one core, tests and all. Some packages ship files that are not valid Python.
python -m compileall -qq -j 0 -x '/tests/' .venv/lib || true
echo "$wanted" > "$stamp"
