# @package _global_
# The paper's Table 1. Jobs run seed by seed, uniform first, so a partial sweep has whole pairs.
experiment: paper_440m
hydra:
  sweeper:
    params:
      seed: 0,1,2,3,4
      size: 440m
      allocation: uniform,cosine,topo_hyper,gromov_sphere,anti_topo_raw
