# @package _global_
scheduler: none
search:
  model:
    dim: [50, 100, 200, 400]
    passes: [5, 10, 20, 40]
    memory: [false, true]
