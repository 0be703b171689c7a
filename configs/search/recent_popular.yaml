# @package _global_
scheduler: none
search:
  model:
    half_life: [0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 2]
