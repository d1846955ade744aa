# @package _global_
size:
  name: 128m
  layers: 12
  hidden: 768
  heads: 12
  width: 2176
train:
  lr: 6e-4
  microbatch: 16
