"""Benchmarks, the census of model families and machine checks. Run them from a checkout."""
