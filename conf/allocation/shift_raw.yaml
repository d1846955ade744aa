kind: measured
statistic: shift
space: raw
