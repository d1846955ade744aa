# @package _global_
# The paper's Figure 3: twelve rules, three seeds, two sizes.
experiment: paper_screen
hydra:
  sweeper:
    params:
      seed: 0,1,2
      size: 128m,256m
      allocation: >-
        uniform,cosine,topo_raw,topo_sphere,topo_hyper,gromov_raw,gromov_sphere,gromov_hyper,
        shift_raw,shift_sphere,shift_hyper,anti_topo_raw
