#!/usr/bin/env bash
# Everything that needs a CUDA GPU: its tests, the preflight, and the benchmark beside peers.
set -euo pipefail
EXTRAS=test
source "$(dirname "$0")/environment.sh"

python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no CUDA GPU.")'
pytest -m cuda
geoalloc bench size=440m

# Contenders share the card, so each run holds only as many as 48 GB can.
launch/benchmark.sh size=128m --rounds 11
launch/benchmark.sh size=440m --rounds 11 --rules= --peers "stock eager"
launch/benchmark.sh size=440m --rounds 11 --rules= --peers "stock compiled,litgpt compiled"
launch/benchmark.sh size=440m --rounds 11 --rules topo_hyper,gromov_raw --peers=
