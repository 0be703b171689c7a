# @package _global_
scheduler: none
search:
  model:
    l2: [10, 30, 60, 100, 200, 300, 600, 1000, 3000, 10000, 30000]
    text_weight: [3, 10, 30, 100, 300, 1000]
