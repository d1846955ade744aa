# @package _global_
# For checking that things work: seconds a run on a CPU.
size:
  name: tiny
  layers: 4
  hidden: 64
  heads: 2
  width: 192
  multiple: 16
  context: 128
  vocab: 1024
  tokenizer: bpe
  needs_gpu: false
train:
  tokens: 409600
  batch_size: 16
  microbatch: 16
  lr: 3e-3
  val_tokens: 65536
