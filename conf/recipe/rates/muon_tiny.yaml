# @package _global_
# The best of four settings on uniform alone: see docs/recipes.md.
train:
  lr: 1e-2
