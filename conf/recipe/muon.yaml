# @package _global_
# A size with no file rates/muon_SIZE.yaml keeps its AdamW rate, untuned. Muon's update is scaled
# to AdamW's root mean square so that it can (arXiv 2502.16982).
size:
  family: qwen3  # Llama with normalised queries and keys
  tied: false
train:
  optimizer: muon
  schedule: wsd
  warmup: 0.02
  final_lr: 0
  zero_init: true
