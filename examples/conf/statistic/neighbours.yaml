# @package _global_
measure:
  statistics:
    turnover:
      _target_: examples.neighbours.turnover
      k: 10
