#!/usr/bin/env bash
# Prints the build of torch that this machine's NVIDIA driver and cards can run: "default" for
# the one that pip gives (CUDA 13), a name such as cu126, or nothing where there is no driver.
set -euo pipefail
command -v nvidia-smi > /dev/null || exit 0

ask() { nvidia-smi --query-gpu="$1" --format=csv,noheader 2> /dev/null | grep -E '^[0-9]+\.'; }

if ! driver="$(ask driver_version | sed -n 1p)"; then
  echo "nvidia-smi fails, so torch is chosen as if there were no GPU. It says:" >&2
  nvidia-smi >&2 || true
  exit 0
fi
# Compute capabilities in tenths. CUDA 13 has no kernels below 7.5, nor 12.6 from 10.0.
capabilities="$(ask compute_cap | tr -d . | sort -n)" || capabilities=80
oldest="${capabilities%%$'\n'*}" newest="${capabilities##*$'\n'}"

if [ "${driver%%.*}" -lt 525 ]; then
  echo "The NVIDIA driver is $driver, and torch needs 525 or newer. Update the driver, or" \
    "install for the CPU alone with TORCH_BUILD=cpu." >&2
  exit 1
elif [ "${driver%%.*}" -ge 580 ] && { [ "$oldest" -ge 75 ] || [ "$newest" -ge 100 ]; }; then
  echo default
elif [ "$newest" -ge 100 ]; then
  echo cu129
else
  echo cu126
fi
