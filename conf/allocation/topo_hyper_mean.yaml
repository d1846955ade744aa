defaults:
  - topo_hyper
  - _self_
exponent: mean
