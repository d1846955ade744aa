kind: measured
statistic: gromov
space: sphere
