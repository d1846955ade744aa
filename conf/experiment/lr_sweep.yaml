# @package _global_
# Tunes the peak rate on uniform alone, with seeds that no comparison uses.
experiment: lr_sweep
hydra:
  sweeper:
    params:
      seed: 100,101
      size: 128m
      train.lr: 3e-4,6e-4,1.2e-3,2.4e-3,4.8e-3
      allocation: uniform
