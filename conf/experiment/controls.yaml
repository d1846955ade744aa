# @package _global_
# Matched controls for topo_hyper. It shares paper_440m's protocol and seeds, and so its runs.
experiment: controls
hydra:
  sweeper:
    params:
      seed: 0,1,2,3,4
      size: 440m
      allocation: >-
        uniform,topo_hyper,topo_hyper_reversed,topo_hyper_permuted,dimension_only,
        topo_hyper_mean,topo_hyper_neurons
