defaults:
  - topo_hyper
  - _self_
width_unit: neurons
