kind: measured
statistic: gromov
space: hyper
