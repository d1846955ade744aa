# The paper's spelling.
defaults:
  - anti_topo_raw
