# @package _global_
# The AdamW runs in docs/study_runs.csv. launch/study.sh gives them their text.
experiment: study
hydra:
  sweeper:
    params:
      seed: 0,1,2,3,4,5
      size: study
      allocation: >-
        uniform,cosine,topo_hyper,gromov_sphere,anti_topo_raw,topo_hyper_reversed,
        topo_hyper_mean,dimension_only
