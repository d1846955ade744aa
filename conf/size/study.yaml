# @package _global_
# A model that a CPU trains in minutes. These settings were tuned for recipe=adamw, on uniform alone.
size:
  name: study
  layers: 6
  hidden: 48
  heads: 2
  width: 128
  multiple: 4
  context: 64
  vocab: 1024
  tokenizer: bpe
  needs_gpu: false
train:
  tokens: 3072000
  batch_size: 32
  microbatch: 32
  lr: 1e-2
  warmup: 0.05
  final_lr: 0
  init_std: 0.08
  val_tokens: 262144
