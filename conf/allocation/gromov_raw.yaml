kind: measured
statistic: gromov
space: raw
