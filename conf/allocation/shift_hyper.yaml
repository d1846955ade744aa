kind: measured
statistic: shift
space: hyper
