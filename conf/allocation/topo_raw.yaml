kind: measured
statistic: topo
space: raw
