#!/usr/bin/env bash
# Makes the measurements in docs/paper.md, under outputs/findings or the folder given.
# It needs Debian's packages debian-handbook and w3m.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
root="${1:-outputs/findings}"
text="${root}-text/handbook.txt"

# Paragraphs of prose only. In indented text, white space would be a quarter of GPT-2's tokens.
mkdir -p "$(dirname "$text")"
export LC_ALL=C.UTF-8
for page in /usr/share/doc/debian-handbook/html/en-US/*.html; do
  w3m -dump -cols 5000 -O UTF-8 "$page"
done | sed -E 's/^ +//' | grep -E '^[A-Z].{200,}$' | grep -v '  ' | sed G > "$text"

settings=(root="$root" data=files data.path="$text" data.probe_share=0.9)
models=openai-community/gpt2,HuggingFaceTB/SmolLM2-135M
geoalloc diagnose -m "${settings[@]}" diagnose.sequences=16 \
  reference.source="$models",EleutherAI/pythia-160m
geoalloc calibrate -m "${settings[@]}" reference.source="$models"
geoalloc report root="$root"
