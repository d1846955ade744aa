# Give allocation.statistic=NAME, one of your measure.statistics.
kind: measured
