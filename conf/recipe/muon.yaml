# @package _global_
size:
  family: qwen3  # Llama with normalised queries and keys
  tied: false
train:
  optimizer: muon
  schedule: wsd
  warmup: 0.02
  final_lr: 0
  zero_init: true
