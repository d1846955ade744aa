defaults:
  - topo_raw
  - _self_
reverse_work: true
