# @package _global_
# For studies on a CPU.
size:
  name: small
  layers: 8
  hidden: 192
  heads: 3
  width: 512
  multiple: 16
  context: 256
  vocab: 4096
  tokenizer: bpe
  needs_gpu: false
train:
  tokens: 4096000
  batch_size: 16
  microbatch: 8
  lr: 2e-3
  val_tokens: 262144
