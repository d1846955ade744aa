# @package _global_
# The best of four settings on uniform alone: see docs/recipe_runs.csv.
train:
  lr: 1e-2
