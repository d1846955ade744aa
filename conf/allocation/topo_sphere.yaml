kind: measured
statistic: topo
space: sphere
