# @package _global_
# Tuned on uniform alone, at half the size's tokens: see docs/recipe_runs.csv.
train:
  lr: 2e-2
  muon_lr_scale: 0.5
