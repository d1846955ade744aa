# @package _global_
size:
  name: 256m
  layers: 16
  hidden: 1024
  heads: 16
  width: 2816
train:
  lr: 5e-4
  microbatch: auto
