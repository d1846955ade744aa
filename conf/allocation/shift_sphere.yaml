kind: measured
statistic: shift
space: sphere
