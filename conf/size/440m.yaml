# @package _global_
size:
  name: 440m
  layers: 24
  hidden: 1152
  heads: 18
  width: 3072
train:
  lr: 4e-4
  microbatch: auto
