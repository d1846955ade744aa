defaults:
  - topo_hyper
  - _self_
order: reversed
