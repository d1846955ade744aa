kind: measured
statistic: topo
space: hyper
